"""Chat messages, from the APIs that send a history as a row of blocks or items."""

from collections.abc import Sequence

from octavo.server.bodies import Json
from octavo.server.service import Service

_UNSEEN = "[An image, which this model cannot see.]"
_SHOWN_BELOW = "[An image, which follows.]"


def text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def image_part(url: str) -> Json:
    return {"type": "image_url", "image_url": {"url": url}}


class Transcript:
    """Gathers a history into messages. The assistant's reasoning, text and calls join into one."""

    def __init__(self, service: Service) -> None:
        self._sees_images = service.llm.requests.processor.placeholder is not None
        self._messages: list[Json] = []
        self._names: dict[str, str] = {}
        self._result_images: list[Json] = []

    def messages(self) -> list[Json]:
        self._show_result_images()
        return [
            message | {"reasoning": "\n".join(message["reasoning"])}
            if "reasoning" in message
            else message
            for message in self._messages
        ]

    def say(self, role: str, parts: Sequence[Json]) -> None:
        if role == "assistant":
            self._answer()["content"] += parts
        else:
            self._show_result_images()
            self._messages.append({"role": role, "content": list(parts)})

    def reason(self, text: str) -> None:
        if text:
            self._answer().setdefault("reasoning", []).append(text)

    def call(self, call_id: str, name: str, arguments: Json | str) -> None:
        self._names[call_id] = name
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._answer().setdefault("tool_calls", []).append(call)

    def result(self, call_id: str, parts: Sequence[Json]) -> None:
        """Add a call's result. Templates take images only from the user, so those come after it.

        A model without vision is told of an image. Its own call asked for that, and a refusal would
        repeat on every later turn.
        """
        note = text_part(_SHOWN_BELOW if self._sees_images else _UNSEEN)
        content = [part if part["type"] == "text" else note for part in parts]
        named = {"name": self._names[call_id]} if call_id in self._names else {}
        self._messages.append({"role": "tool", "tool_call_id": call_id, "content": content} | named)
        if self._sees_images:
            self._result_images += (part for part in parts if part["type"] != "text")

    def _answer(self) -> Json:
        """The assistant's message that ends the transcript, which may be a new one."""
        self._show_result_images()
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": []})
        return self._messages[-1]

    def _show_result_images(self) -> None:
        if images := self._result_images:
            self._result_images = []
            self._messages.append({"role": "user", "content": images})
