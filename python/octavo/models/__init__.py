"""Model families: each translates its transformers config into shared blocks."""
