"""/v1/chat/completions."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta

from octavo.core.outputs import CompletionOutput, RequestOutput
from octavo.core.prompts import TextPrompt
from octavo.core.validation import Count, InvalidValue, Positive
from octavo.frontend.inputs.requests import Prepared
from octavo.server.bodies import GenerationBody, Json
from octavo.server.chat.conversation import render
from octavo.server.chat.replies import MessageWriter, Reply
from octavo.server.chat.tools import ToolChoice, Tools
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, Events
from octavo.server.generation import Generation, encoded, ending, prepare
from octavo.server.openai.constraints import blaming
from octavo.server.openai.logprobs import Speller, chat_logprobs, prompt_logprobs

_MESSAGE: Json = {"role": "assistant", "content": None, "refusal": None}
_OPENING: Json = {"delta": _MESSAGE | {"content": ""}, "logprobs": None, "finish_reason": None}


class ChatBody(GenerationBody, kw_only=True):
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
    tools: list[Json] | None = None
    tool_choice: Literal["none", "auto", "required"] | ToolChoice = "auto"
    parallel_tool_calls: bool = True
    # Neither can change an answer: one keeps it for OpenAI's dashboard, and one only saves time.
    store: bool = False
    prediction: Json | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        **GenerationBody.unsupported,
        "audio": (),
        "chat_template": (),
        "echo": (False,),
        "function_call": ("none",),
        "functions": ([],),
        "mm_processor_kwargs": ({},),
        "modalities": (["text"],),
        "web_search_options": (),
    }


async def chat(context: RequestContext, body: ChatBody) -> Json | Events:
    if body.top_logprobs and not body.logprobs:
        raise InvalidValue("top_logprobs needs logprobs=true", "top_logprobs")
    if body.max_completion_tokens is not None:
        body.sampling["max_tokens"] = body.max_completion_tokens
    settings: Json = {"logprobs": body.top_logprobs if body.logprobs else None}
    if "max_tokens" not in body.sampling | context.service.llm.requests.defaults.lengths:
        settings["max_tokens"] = None  # The room that is left.
    prompt, reply = await context.offload(_plan, context, body)
    settings["structured_outputs"] = reply.constraint
    try:
        (prepared,) = await prepare(context, body, [prompt], **settings)
    except InvalidValue as error:
        error.field = _own_name(error.field, body)
        raise
    markers = frozenset(reply.marker_tokens.values())
    prepared = replace(prepared, markers=markers, syntax=reply.syntax)
    writers = [
        MessageWriter(reply, body.stream, body.include_reasoning) for _ in range(prepared.params.n)
    ]
    choices = _Choices(body, prepared, writers)
    generation = Generation(context, body, [prepared], [choices])
    if body.stream:
        return generation.stream("chatcmpl", "chat.completion.chunk")
    return await generation.whole("chatcmpl", "chat.completion") | choices.about_prompt


def _plan(context: RequestContext, body: ChatBody) -> tuple[TextPrompt, Reply]:
    service = context.service
    tools = Tools(service, body.tools or [], body.tool_choice, body.parallel_tool_calls)
    prompt = render(service, body.messages, body, tools.format)
    if body.add_special_tokens is not None:
        prompt["add_special_tokens"] = body.add_special_tokens
    with blaming(body.constraint_field or "tools"):
        return prompt, Reply(service, prompt["prompt"], tools, body.constraint())


def _own_name(field: str | None, body: ChatBody) -> str | None:
    """What a chat request calls a field of the offline API."""
    if field == "max_tokens" and body.max_completion_tokens is not None:
        return "max_completion_tokens"
    return {"prompt": "messages", "logprobs": "top_logprobs"}.get(field or "", field)


class _Choices:
    def __init__(self, body: ChatBody, prepared: Prepared, writers: list[MessageWriter]) -> None:
        self._body = body
        self._writers = writers
        self._speller = Speller(prepared.tokenizer, body.return_tokens_as_token_ids)
        self._begun = False
        self.about_prompt: Json = {}
        """vLLM's extra fields of a whole response."""

    def __call__(self, output: RequestOutput) -> Iterator[Json]:
        if not self._begun:
            self._begun = True
            self._describe_prompt(output)
            # Clients need each choice opened once, in order, by a chunk with nothing else in it.
            # They also time the first chunk as the first token, so these wait for that token.
            for index in range(len(self._writers) if self._body.stream else 0):
                yield {"index": index} | _OPENING
        yield from map(self._choice, output.outputs)

    def _choice(self, sample: CompletionOutput) -> Json:
        body = self._body
        delta, finish_reason = self._writers[sample.index].write(sample)
        logprobs = None
        if sample.logprobs is not None:
            tokens, count = sample.token_ids, body.top_logprobs
            logprobs = chat_logprobs(self._speller, tokens, sample.logprobs, count)
        return {
            "index": sample.index,
            **({"delta": delta} if body.stream else {"message": _MESSAGE | delta}),
            "logprobs": logprobs,
            **ending(sample, body),
            "finish_reason": finish_reason,
        }

    def _describe_prompt(self, output: RequestOutput) -> None:
        tokens, count = output.prompt_token_ids, self._body.sampling.get("prompt_logprobs")
        if output.prompt_logprobs is not None:
            scores = prompt_logprobs(tokens, output.prompt_logprobs, count)
            self.about_prompt["prompt_logprobs"] = encoded(scores)
        if self._body.return_token_ids:
            self.about_prompt["prompt_token_ids"] = tokens


ENDPOINT = Endpoint("/v1/chat/completions", ChatBody, chat)
