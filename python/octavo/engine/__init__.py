"""Scheduling and the step loop. This package knows token ids and pages, but no tensors or text."""
