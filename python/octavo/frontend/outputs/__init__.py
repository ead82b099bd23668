"""From the engine's deltas to the text and outputs that a user gets."""
