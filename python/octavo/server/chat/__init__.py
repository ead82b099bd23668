"""The one path from a conversation to a reply, whichever API asked for it."""
