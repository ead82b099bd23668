"""The transformer blocks that families are made of."""
