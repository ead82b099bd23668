"""Guessing where a later prompt will part from this one, so that a recurrent state is kept there.

The guess reads only token ids, so it also serves chats that the client has rendered itself.
"""

from collections.abc import Container

_HEADER = 16  # The most tokens with which a template opens a message, be it empty reasoning too.
_DOCUMENT, _QUESTION = 1024, 256


def resume_points(
    tokens: list[int], special: Container[int], end_of_turn: Container[int]
) -> tuple[int, ...]:
    """Positions in a prompt, at or just before the places where others are likely to differ."""

    def first(wanted: Container[int], start: int) -> int:
        return next((i for i in range(max(start, 0), len(tokens)) if tokens[i] in wanted), -1) + 1

    points = {
        # The end of the system prompt. Not every template closes it as it closes a turn.
        first(end_of_turn, _HEADER - 1),
        first(special, _HEADER - 1),
        # The end of the last message. A template may open the reply otherwise once it is history.
        first(special, len(tokens) - _HEADER),
        len(tokens) - _QUESTION if len(tokens) >= _DOCUMENT else 0,
    }
    return tuple(sorted(points - {0}))
