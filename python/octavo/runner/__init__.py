"""One device: its model, KV storage, batch tensors, graphs and sampler."""
