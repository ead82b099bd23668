"""Models: each family translates its transformers config into shared blocks."""
