"""Constraints on output: each is written as a Lark grammar, which llguidance turns into masks."""
