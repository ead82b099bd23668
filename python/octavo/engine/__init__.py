"""Scheduling and the step loop. It knows token ids and pages; no tensors and no text."""
