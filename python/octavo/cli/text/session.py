"""The loop of `octavo chat`, and its slash commands."""

import re
import sys
from collections.abc import Iterator

from octavo.cli.terminal import note
from octavo.cli.text.conversation import Conversation
from octavo.core.outputs import GenerationError
from octavo.core.system.files import reading, without_nul
from octavo.core.validation import InvalidValue

COMMANDS = {
    "/system": "Show the system message, or set it: /system TEXT. /system - removes it.",
    "/clear": "Forget the conversation, but not the system message.",
    "/help": "Show this list.",
    "/bye": "Leave. So does Ctrl-D.",
}
_KEYS = {
    "Ctrl-C": "Stop the answer, or discard what you have typed.",
    "Alt-Enter": 'Start a new line. So does Enter between """ and """, and pasting.',
    "Up, Ctrl-R": "Recall or search earlier messages.",
}
_ALIASES = {"/exit": "/bye", "/quit": "/bye", "/?": "/help"}
_COMMAND = re.compile(r"(/[a-z?]+)(?:\s+(.*))?", re.DOTALL)


class Session:
    """Reads messages and commands until the input ends.

    At a terminal, an error or Ctrl-C ends only the answer. With piped input Ctrl-C ends the chat.
    """

    def __init__(self, conversation: Conversation) -> None:
        self._conversation = conversation
        self._is_typed = sys.stdin.isatty()

    def run(self, save_history: bool) -> None:
        for entry in self._entries(save_history):
            match = _COMMAND.fullmatch(entry.strip())
            name = _ALIASES.get(match[1], match[1]) if match else None
            if name == "/bye":
                return
            try:
                if match and name and (name in COMMANDS or self._is_typed):
                    self._obey(name, match[2])
                elif entry.strip():
                    self._conversation.ask(entry)
            except (InvalidValue, GenerationError) as error:
                print(f"octavo: {error}", file=sys.stderr)
            except KeyboardInterrupt:
                if not self._is_typed:
                    raise
            if self._is_typed and entry.strip():
                note("")

    def _entries(self, save_history: bool) -> Iterator[str]:
        if not self._is_typed:
            return _piped_lines()
        from octavo.cli.text.line_editor import typed_entries

        return typed_entries(COMMANDS, save_history)

    def _obey(self, name: str, text: str | None) -> None:
        conversation = self._conversation
        if name == "/help":
            rows = (f"  {key:<12}{meaning}" for key, meaning in (COMMANDS | _KEYS).items())
            print(*rows, sep="\n", file=sys.stderr)
        elif name == "/clear":
            conversation.turns.clear()
            note("The conversation is cleared.")
        elif name != "/system":
            note(f"There is no command {name}; /help lists them.")
        elif text is None:
            note(conversation.system or "There is no system message.")
        elif text == "-":
            conversation.system = None
            note("The system message is removed.")
        else:
            conversation.check_system(text)
            conversation.system = text
            note("The system message is set.")


def _piped_lines() -> Iterator[str]:
    while True:
        with reading("standard input"):
            line = without_nul(sys.stdin.readline(), "standard input")
        if not line:
            return
        yield line.removeprefix("\ufeff").rstrip("\r\n")
