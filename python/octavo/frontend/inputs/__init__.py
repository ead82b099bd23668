"""From what a user sends to validated requests for the engine."""
