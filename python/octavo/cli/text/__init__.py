"""`octavo generate` and `octavo chat`: answers streamed to the terminal."""

from octavo.cli.text.commands import Chat, Generate

__all__ = ["Chat", "Generate"]
