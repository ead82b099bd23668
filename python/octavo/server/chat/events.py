"""What a model says in a chat, in terms that belong to no API.

Events come in the order that the model wrote them, and no text is empty. Unless streamed, there is
a single update, in which each run of reasoning or text and each call is one event.
"""

from msgspec import Struct

from octavo.core.outputs import LogprobsByToken
from octavo.server.generation import Usage


class Reasoning(Struct):
    """More of the model's reasoning, without its tags."""

    text: str


class Text(Struct):
    """More of the answer."""

    text: str


class ToolCall(Struct):
    """More of a call of a function. Only a call's first event has its `id` and `name`."""

    index: int
    """Among the calls of the reply."""
    arguments: str
    """More of a JSON object's text."""
    id: str | None = None
    name: str | None = None


class Finish(Struct):
    """The last event of a reply."""

    reason: str
    """One of "stop", "length" and "abort", or "tool_calls" for a stop after any calls."""
    stopped_by: int | str | None
    """The stop string or stop token. None for the model's own end of sequence."""


ChatEvent = Reasoning | Text | ToolCall | Finish


class ReplyDelta(Struct):
    """What one reply has gained since the last update."""

    index: int
    """Among the request's `n` replies."""
    events: list[ChatEvent]
    """Empty while the new tokens' text is held back, as it may be the start of a marker."""
    token_ids: list[int]
    logprobs: list[LogprobsByToken] | None


class ChatUpdate(Struct):
    """The news of a chat request, as an API's renderer gets it."""

    replies: list[ReplyDelta]
    usage: Usage
    """Every update has it, since some APIs report usage before the first word."""
    prompt_token_ids: list[int]
    prompt_logprobs: list[LogprobsByToken | None] | None
