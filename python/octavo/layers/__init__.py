"""The blocks that models are made of. A layer is built from shapes, and loaded afterwards."""
