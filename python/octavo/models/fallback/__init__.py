"""Running transformers' own definition of a model on our layers and cache."""
