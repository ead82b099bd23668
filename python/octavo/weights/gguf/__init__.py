"""GGUF files, presented as the transformers checkpoints that they were converted from.

The rest of Octavo sees a config.json, and tensors under the names and in the order that the model's
family expects. `model.py` is the place to start reading.
"""
