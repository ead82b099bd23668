"""`truncation: "auto"`, which drops the oldest turns of a conversation that does not fit."""

from collections.abc import Awaitable, Callable
from contextlib import suppress
from dataclasses import replace

from octavo.core.validation import PromptTooLong
from octavo.server.bodies import Json
from octavo.server.chat.conversation import Conversation
from octavo.server.chat.turn import ChatTurn

_REPLY_SHARE = 8
"""A conversation fits if it leaves the reply one part in so many, or all that was asked for."""


async def truncated_turn(
    conversation: Conversation, prepare: Callable[[Conversation], Awaitable[ChatTurn]]
) -> ChatTurn:
    """The turn for as much of the conversation's end as fits."""
    messages = conversation.messages
    opening, question, cuts = _cuts(messages)

    async def cut_at(place: int) -> ChatTurn:
        kept = messages[question : question + 1] if opening <= question < place else []
        return await prepare(
            replace(conversation, messages=messages[:opening] + kept + messages[place:])
        )

    best, low, high, trying = None, 0, len(cuts), 0  # Most conversations fit whole.
    while low < high:
        turn = None
        with suppress(PromptTooLong):
            turn = await cut_at(cuts[trying])
        if turn and _has_room(turn):
            best, high = turn, trying
        else:
            low = trying + 1
        trying = (low + high) // 2
    return best or await cut_at(cuts[-1])


def _cuts(messages: list[Json]) -> tuple[int, int, list[int]]:
    """The end of the opening instructions, the user's last turn, and where the rest may begin.

    Those two always stay, and no result is parted from its call.
    """
    roles = [message["role"] for message in messages]
    opening = next((i for i, role in enumerate(roles) if role not in ("system", "developer")), 0)
    question = max((i for i, role in enumerate(roles) if role == "user"), default=-1)
    later = range(opening + 1, len(roles))
    cuts = [i for i in later if roles[i] == ("user" if i <= question else "assistant")]
    return opening, question, [opening, *cuts]


def _has_room(turn: ChatTurn) -> bool:
    request, asked = turn.prepared.request, turn.prepared.params.max_tokens
    share = (len(request.prompt) + request.max_tokens) // _REPLY_SHARE
    return request.max_tokens >= min(share, asked or share)
