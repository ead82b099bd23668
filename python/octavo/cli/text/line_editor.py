"""Reading messages at a terminal, with editing, history and completion."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from prompt_toolkit import PromptSession
from prompt_toolkit.completion import WordCompleter
from prompt_toolkit.filters import is_searching
from prompt_toolkit.history import FileHistory, InMemoryHistory
from prompt_toolkit.key_binding import KeyBindings, KeyPressEvent
from prompt_toolkit.output import create_output

from octavo.cli.terminal import note

_QUOTES = '"""'
_keys = KeyBindings()


@_keys.add("enter", filter=~is_searching)
def _send(event: KeyPressEvent) -> None:
    text = event.current_buffer.text
    if text.startswith(_QUOTES) and not text[len(_QUOTES) :].rstrip().endswith(_QUOTES):
        event.current_buffer.newline(copy_margin=False)
    else:
        event.current_buffer.validate_and_handle()


@_keys.add("escape", "enter")
def _new_line(event: KeyPressEvent) -> None:
    event.current_buffer.newline(copy_margin=False)


class _SavedHistory(FileHistory):
    """A history in a file that only its owner can read. A chat goes on without it if need be."""

    def __init__(self) -> None:
        home = os.environ.get("XDG_STATE_HOME") or "~/.local/state"
        self._path = Path(home, "octavo/chat_history").expanduser()
        super().__init__(self._path)

    def load_history_strings(self) -> Iterator[str]:
        with suppress(OSError):
            yield from super().load_history_strings()

    def store_string(self, string: str) -> None:
        with suppress(OSError):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._path.touch(0o600)
            super().store_string(string)


def typed_entries(commands: Mapping[str, str], save_history: bool) -> Iterator[str]:
    """What the user enters, until Ctrl-D. Tab completes the `commands`."""
    session: PromptSession[str] = PromptSession(
        ">>> ",
        multiline=True,
        prompt_continuation="... ",
        placeholder=[("dim", "Send a message, or /help")],
        history=_SavedHistory() if save_history else InMemoryHistory(),
        completer=WordCompleter(list(commands), sentence=True),
        complete_while_typing=False,
        reserve_space_for_menu=0,
        key_bindings=_keys,
        output=create_output(always_prefer_tty=True),
    )
    while True:
        try:
            text = session.prompt()
        except EOFError:
            return
        except KeyboardInterrupt:
            note("Ctrl-D or /bye ends the chat.")
            continue
        if text.startswith(_QUOTES):
            text = text.rstrip().removeprefix(_QUOTES).removesuffix(_QUOTES).strip("\n")
        yield text
