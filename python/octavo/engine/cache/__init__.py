"""Which pages of the KV cache each sequence holds."""
