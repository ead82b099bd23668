"""Features that take part in a step before or after its forward pass."""
