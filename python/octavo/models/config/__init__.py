"""Reading the settings that a model is saved with."""
