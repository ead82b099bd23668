"""A reply as the items of a response, and the events that build each item."""

from collections.abc import Iterator, Mapping

from octavo.server.bodies import Json
from octavo.server.chat.blocks import Block, BlockWriter
from octavo.server.chat.events import ChatUpdate
from octavo.server.chat.turn import ChatTurn
from octavo.server.openai.logprobs import TokenNames, chat_logprobs
from octavo.server.openai.responses.store import item_id
from octavo.server.openai.responses.tools import CUSTOM_PARAMETER, Callee

_ID_PREFIXES = {
    "reasoning": "rs",
    "message": "msg",
    "function_call": "fc",
    "custom_tool_call": "ctc",
}


class ItemWriter(BlockWriter):
    """Writes each block as an item. `items` has those that are done."""

    def __init__(self, response_id: str, turn: ChatTurn, callees: Mapping[str, Callee]) -> None:
        super().__init__(len(turn.prepared.request.prompt))
        self.items: list[Json] = []
        self._response_id = response_id
        self._callees = callees
        self._token_names = TokenNames(turn.prepared.tokenizer, as_ids=False)
        self._top_logprobs = turn.prepared.params.logprobs or 0
        self._new_logprobs: list[Json] = []
        self._text_logprobs: list[Json] = []
        self._item: Json = {}
        """The open item, as it was announced."""

    def render(self, update: ChatUpdate) -> list[Json]:
        for reply in update.replies:
            if reply.logprobs:
                scored = reply.token_ids, reply.logprobs, self._top_logprobs
                self._new_logprobs += chat_logprobs(self._token_names, *scored)["content"]
        return super().render(update)

    def holds(self, name: str) -> bool:
        """Any text is a custom tool's input, so its client could not tell that a call is broken."""
        return name in self._callees and self._callees[name].is_custom

    def opened(self, block: Block) -> Iterator[Json]:
        item = self._empty_item(block)
        name = item_id(_ID_PREFIXES[item["type"]], self._response_id, block.index)
        self._item = item | {"id": name, "status": "in_progress"}
        yield {
            "type": "response.output_item.added",
            "output_index": block.index,
            "item": self._item,
        }
        if block.kind != "call":
            yield self._event("content_part.added", block, part=_part(block, []))

    def extended(self, block: Block, piece: str) -> Iterator[Json]:
        if block.kind == "text":
            yield self._event("output_text.delta", block, delta=piece, logprobs=self._logprobs())
        elif block.kind == "reasoning":
            yield self._event("reasoning_text.delta", block, delta=piece)
        elif self._item["type"] == "function_call":
            yield self._event("function_call_arguments.delta", block, delta=piece)

    def closed(self, block: Block) -> Iterator[Json]:
        text = block.text
        if block.kind != "call":
            scored: Json = {"logprobs": self._all_logprobs()} if block.kind == "text" else {}
            part = _part(block, scored.get("logprobs", []))
            done: Json = {"content": [part]}
            yield self._event(f"{part['type']}.done", block, text=text, **scored)
            yield self._event("content_part.done", block, part=part)
        elif self._item["type"] == "function_call":
            done = {"arguments": text or "{}"}
            yield self._event("function_call_arguments.done", block, **done)
        else:
            given = (block.arguments() or {}).get(CUSTOM_PARAMETER)
            done = {"input": given if isinstance(given, str) else text}
            yield self._event("custom_tool_call_input.delta", block, delta=done["input"])
            yield self._event("custom_tool_call_input.done", block, **done)
        is_whole = block.arguments() is not None if block.kind == "call" else not self.is_cut_short
        item = self._item | done | {"status": "completed" if is_whole else "incomplete"}
        self.items.append(item)
        yield {"type": "response.output_item.done", "output_index": block.index, "item": item}

    def _empty_item(self, block: Block) -> Json:
        if block.kind == "reasoning":
            return {"type": "reasoning", "summary": [], "content": []}
        if block.kind == "text":
            return {"type": "message", "role": "assistant", "content": []}
        callee = self._callees.get(block.name) or Callee(block.name)
        call = {"call_id": block.call_id, "name": callee.name}
        if callee.namespace:
            call["namespace"] = callee.namespace
        if callee.is_custom:
            return {"type": "custom_tool_call", "input": ""} | call
        return {"type": "function_call", "arguments": ""} | call

    def _event(self, name: str, block: Block, **fields: object) -> Json:
        place = {"item_id": self._item["id"], "output_index": block.index}
        part = {} if block.kind == "call" else {"content_index": 0}
        return {"type": f"response.{name}", **place, **part, **fields}

    def _logprobs(self) -> list[Json]:
        """Those of the tokens since the last text, which now count towards the open one."""
        new, self._new_logprobs = self._new_logprobs, []
        self._text_logprobs += new
        return new

    def _all_logprobs(self) -> list[Json]:
        self._logprobs()
        everything, self._text_logprobs = self._text_logprobs, []
        return everything


def _part(block: Block, logprobs: list[Json]) -> Json:
    if block.kind == "reasoning":
        return {"type": "reasoning_text", "text": block.text}
    return {"type": "output_text", "text": block.text, "annotations": [], "logprobs": logprobs}
