"""Replacing a running model's weights, and giving its memory back while it sleeps."""
