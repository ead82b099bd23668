"""/v1/chat/completions."""

from collections.abc import Iterator
from itertools import chain
from typing import Annotated, ClassVar, Literal

from msgspec import Meta

from octavo.core.validation import Count, InvalidValue, Positive, Unsupported
from octavo.server.bodies import Json
from octavo.server.chat.conversation import ChatPrompt, render_prompt
from octavo.server.chat.events import ChatUpdate, Reasoning, ReplyDelta, Text, ToolCall
from octavo.server.chat.replies import ReplyFormat
from octavo.server.chat.turn import ChatTurn
from octavo.server.constraints import blaming
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.openai.bodies import GenerationBody
from octavo.server.openai.conversations import UNSUPPORTED_IN_PROMPTS, ToolChoice, conversation_of
from octavo.server.openai.envelope import Envelope, Rendered, encoded, rendered
from octavo.server.openai.logprobs import TokenNames, chat_logprobs, prompt_logprobs
from octavo.server.service import Service

_MESSAGE: Json = {"role": "assistant", "content": None, "refusal": None}
_OPENING: Json = {"delta": _MESSAGE | {"content": ""}, "logprobs": None, "finish_reason": None}


class ChatBody(GenerationBody, kw_only=True):
    """A conversation to continue."""

    messages: Annotated[list[Json], Meta(min_length=1)]
    max_completion_tokens: Positive | None = None
    logprobs: bool = False
    top_logprobs: Count = 0
    add_generation_prompt: bool | None = None
    continue_final_message: bool = False
    add_special_tokens: bool | None = None
    chat_template_kwargs: Json | None = None
    documents: list[dict[str, str]] | None = None
    reasoning_effort: str | None = None
    include_reasoning: bool = True
    echo: bool = False
    return_prompt_text: bool = False
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # Neither can change an answer: one keeps it for OpenAI's dashboard, and one only saves time.
    store: bool = False
    prediction: Json | None = None

    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        **UNSUPPORTED_IN_PROMPTS,
        "audio": (),
        "function_call": ("none",),
        "functions": ([],),
        "modalities": (["text"],),
        "web_search_options": (),
    }


async def chat(context: RequestContext, body: ChatBody) -> Json | EventStream:
    if body.top_logprobs and not body.logprobs:
        raise InvalidValue("top_logprobs needs logprobs=true", "top_logprobs")
    if body.max_completion_tokens is not None:
        body.sampling["max_tokens"] = body.max_completion_tokens
    prompt, reply = await context.offload(_plan, context.service, body)
    options, logprobs = body.options(context.service), body.top_logprobs if body.logprobs else None
    try:
        turn = await ChatTurn.prepare(context, options, prompt, reply, logprobs=logprobs)
    except InvalidValue as error:
        error.field = _own_name(error.field, body)
        raise
    renderer = _Renderer(body, turn, body.names_tokens_by_id(context.service))
    envelope = Envelope(context, body, "chatcmpl")
    outputs = turn.run(renderer.render)
    if body.stream:
        return envelope.stream("chat.completion.chunk", outputs, renderer.prompt_fields)
    return await envelope.whole("chat.completion", outputs) | renderer.prompt_fields


def _plan(service: Service, body: ChatBody) -> tuple[ChatPrompt, ReplyFormat]:
    conversation = conversation_of(body.messages, body, body.tool_choice, body.parallel_tool_calls)
    prompt = render_prompt(service, conversation)
    with blaming(body.constraint_field or "tools"):
        return prompt, ReplyFormat(service, prompt, body.constraint())


def _own_name(field: str | None, body: ChatBody) -> str | None:
    """A chat completion's name for a field of the offline API."""
    if field == "max_tokens" and body.max_completion_tokens is not None:
        return "max_completion_tokens"
    return {"prompt": "messages", "logprobs": "top_logprobs"}.get(field or "", field)


def _echo(body: ChatBody) -> str:
    """The text of the last message, if `echo` asks for it and the reply has the same speaker."""
    last = body.messages[-1]
    goes_on = body.continue_final_message or body.add_generation_prompt is False
    if not (body.echo and (goes_on or last.get("role") == "assistant")):
        return ""
    parts = content if isinstance(content := last.get("content"), list) else [content]
    texts = (part.get("text") if isinstance(part, dict) else part for part in parts)
    return "\n".join(text for text in texts if isinstance(text, str))


class _Renderer:
    """Turns chat updates into choices: with a delta if streamed, and else with a message."""

    def __init__(self, body: ChatBody, turn: ChatTurn, by_id: bool) -> None:
        self._body = body
        self._n = turn.prepared.params.n
        self._key = "delta" if body.stream else "message"
        self._is_plain = turn.reply.is_plain
        self._token_names = TokenNames(turn.prepared.tokenizer, by_id)
        self._begun = False
        self.prompt_fields: Json = {}
        """vLLM's extra fields of a whole response, or of a stream's first chunk."""
        if body.return_token_ids:
            self.prompt_fields["prompt_token_ids"] = turn.prepared.request.prompt
        if body.return_prompt_text:
            self.prompt_fields["prompt_text"] = turn.prepared.prompt
        self._echoes = dict.fromkeys(range(self._n), _echo(body))

    def render(self, update: ChatUpdate) -> Rendered:
        choices: Iterator[Json] = map(self._choice, update.replies)
        if not self._begun:
            self._begun = True
            self._describe_prompt(update)
            # Clients need each choice opened once, in order, by a chunk with nothing else in it.
            # They also time the first chunk as the first token, so these wait for that token.
            if self._body.stream:
                choices = chain(({"index": index} | _OPENING for index in range(self._n)), choices)
        return rendered(choices, update.usage)

    def _choice(self, reply: ReplyDelta) -> Json:
        body = self._body
        delta: Json = {}
        finish_reason = stop_reason = logprobs = None
        for event in reply.events:
            if isinstance(event, Text):
                delta["content"] = delta.get("content", "") + event.text
            elif isinstance(event, Reasoning):
                if body.include_reasoning:  # Clients are split between the two names.
                    reasoning = delta.get("reasoning", "") + event.text
                    delta["reasoning"] = delta["reasoning_content"] = reasoning
            elif isinstance(event, ToolCall):
                delta.setdefault("tool_calls", []).append(self._call(event))
            else:
                finish_reason, stop_reason = self._finish_reason(event.reason), event.stopped_by
        if echo := self._echoes.pop(reply.index, ""):
            delta["content"] = echo + delta.get("content", "")
        if self._is_plain or not (body.stream or "tool_calls" in delta):
            delta.setdefault("content", "")
        if reply.logprobs is not None:
            tokens, count = reply.token_ids, body.top_logprobs
            logprobs = chat_logprobs(self._token_names, tokens, reply.logprobs, count)
        choice: Json = {
            "index": reply.index,
            self._key: delta if body.stream else _MESSAGE | delta,
            "logprobs": logprobs,
            "finish_reason": finish_reason,
            "stop_reason": stop_reason,
        }
        if body.return_token_ids:
            choice["token_ids"] = reply.token_ids
        return choice

    def _call(self, event: ToolCall) -> Json:
        call: Json = {"function": {"arguments": event.arguments}}
        if event.name is not None:  # Only once: clients join whatever is repeated.
            call["function"]["name"] = event.name
            call |= {"id": event.id, "type": "function"}
        return {"index": event.index} | call if self._body.stream else call

    def _finish_reason(self, reason: str) -> str:
        """After the call of a function that the request named, OpenAI reports a plain stop."""
        choice = self._body.tool_choice
        named = isinstance(choice, ToolChoice) and choice.type == "function"
        return "stop" if named and reason == "tool_calls" else reason

    def _describe_prompt(self, update: ChatUpdate) -> None:
        tokens, count = update.prompt_token_ids, self._body.sampling.get("prompt_logprobs")
        if update.prompt_logprobs is not None:
            logprobs = prompt_logprobs(tokens, update.prompt_logprobs, count)
            self.prompt_fields["prompt_logprobs"] = encoded(logprobs)


ENDPOINT = Endpoint("/v1/chat/completions", ChatBody, chat)
