"""What a chat reply holds beside its text: reasoning, and calls of tools."""
