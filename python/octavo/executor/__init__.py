"""Executors: runners in this process, in child processes or on Ray, behind `Executor`."""
