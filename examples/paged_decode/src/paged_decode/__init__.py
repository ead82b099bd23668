"""A paged decode loop for Llama checkpoints, from `octavo.ops` and none of the engine."""
