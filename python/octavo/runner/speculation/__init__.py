"""Models that draft tokens for the main model to verify."""
