"""/v1/completions, and scoring through `echo`."""

from functools import cached_property
from typing import Any, ClassVar

from octavo.core.outputs import CompletionOutput, RequestOutput
from octavo.core.prompts import Prompt
from octavo.core.validation import Count, InvalidValue, Unsupported
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.server.bodies import Json
from octavo.server.context import RequestContext
from octavo.server.endpoint import Endpoint, EventStream
from octavo.server.generation import Generation, Usage, prepare
from octavo.server.openai.bodies import GenerationBody
from octavo.server.openai.envelope import Envelope, Rendered, rendered
from octavo.server.openai.logprobs import CompletionLogprobs, TokenNames, prompt_logprobs


class CompletionBody(GenerationBody, kw_only=True):
    """One or more prompts to continue, or to score."""

    prompt: str | list[int | str | list[int]]
    echo: bool = False
    logprobs: Count | None = None
    add_special_tokens: bool = True

    unsupported: ClassVar[Unsupported] = {
        **GenerationBody.unsupported,
        "prompt_embeds": (),
        "suffix": ("",),
    }


async def complete(context: RequestContext, body: CompletionBody) -> Json | EventStream:
    if body.echo and context.service.llm.requests.limits.max_source_length:
        raise InvalidValue("an encoder's prompt is not continued or scored; drop echo", "echo")
    limit = context.service.options.max_prompts
    prompts = await context.offload(
        listed_prompts, "prompt", body.prompt, body.add_special_tokens, limit
    )
    settings = {"logprobs": body.logprobs} | _scoring(body)
    options, constraint = body.options(context.service), body.constraint()
    batch = await prepare(context, options, prompts, constraint, **settings)
    by_id = body.names_tokens_by_id(context.service)
    renderers = [_Renderer(body, each, position, by_id) for position, each in enumerate(batch)]
    outputs = Generation(context, options, batch, constraint).run(
        lambda position, output, usage: renderers[position].render(output, usage)
    )
    envelope = Envelope(context, body, "cmpl")
    if body.stream:
        return envelope.stream("text_completion", outputs)
    return await envelope.whole("text_completion", outputs)


def listed_prompts(field: str, given: Any, add_special_tokens: bool, limit: int) -> list[Prompt]:
    """The prompts in a field that holds a text, token ids, or a list of either."""
    kinds = {str} if isinstance(given, str) else set(map(type, given))
    if len(kinds) != 1:
        raise InvalidValue(
            f"{field} must be a text, a list of token ids, or a list of either; none may be empty",
            field,
        )
    listed = [given] if isinstance(given, str) or kinds == {int} else given
    if len(listed) > limit:
        raise InvalidValue(
            f"{len(listed)} prompts are over the limit of {limit} (max_prompts); split the request",
            field,
        )
    if kinds == {str}:
        return [{"prompt": text, "add_special_tokens": add_special_tokens} for text in listed]
    return [{"prompt_token_ids": tokens} for tokens in listed]


def _scoring(body: CompletionBody) -> Json:
    """The prompt logprobs that `echo` needs, beyond what `prompt_logprobs` asks for."""
    only_prompt = body.sampling.get("max_tokens") == 0
    if only_prompt and not (body.echo or "prompt_logprobs" in body.sampling):
        raise InvalidValue("max_tokens=0 generates nothing; raise it, or set echo", "max_tokens")
    if body.echo and (body.logprobs is not None or only_prompt):
        return {"prompt_logprobs": max(body.logprobs or 0, body.sampling.get("prompt_logprobs", 0))}
    return {}


class _Renderer:
    """Turns one prompt's outputs into choices. Each sample's first also describes the prompt."""

    def __init__(
        self, body: CompletionBody, prepared: PreparedRequest, position: int, by_id: bool
    ) -> None:
        self._body = body
        self._prepared = prepared
        self._first_index = position * prepared.params.n
        self._token_names = TokenNames(prepared.tokenizer, by_id)
        self._begun: dict[int, CompletionLogprobs] = {}
        self._prompt_logprobs: Any = None

    def render(self, output: RequestOutput, usage: Usage) -> Rendered:
        self._prompt_logprobs = self._prompt_logprobs or output.prompt_logprobs
        choices = rendered(map(self._choice, output.outputs), usage)
        if len(self._begun) == self._prepared.params.n:
            self._prompt_logprobs = None  # Or those of all prompts would pile up.
        return choices

    def _choice(self, sample: CompletionOutput) -> Json:
        body, prompt = self._body, self._prepared.request.prompt
        choice = {"index": self._first_index + sample.index, "text": sample.text, "logprobs": None}
        tokens, logprobs = sample.token_ids, sample.logprobs or []
        if sample.index not in self._begun:
            self._begun[sample.index] = CompletionLogprobs(self._token_names, body.logprobs or 0)
            if body.echo:
                choice["text"] = self._prompt_text + sample.text
                tokens, logprobs = prompt + tokens, [*(self._prompt_logprobs or ()), *logprobs]
            if (count := body.sampling.get("prompt_logprobs")) is not None:
                choice["prompt_logprobs"] = prompt_logprobs(prompt, self._prompt_logprobs, count)
            if body.return_token_ids:
                choice["prompt_token_ids"] = prompt
        if body.logprobs is not None:
            choice["logprobs"] = self._begun[sample.index].add(tokens, logprobs)
        choice["finish_reason"], choice["stop_reason"] = sample.finish_reason, sample.stop_reason
        if body.return_token_ids:
            choice["token_ids"] = sample.token_ids
        return choice

    @cached_property
    def _prompt_text(self) -> str:
        prepared = self._prepared
        if prepared.prompt is not None and prepared.params.truncate_prompt_tokens is None:
            return prepared.prompt
        return prepared.tokenizer.decode(prepared.request.prompt) if prepared.tokenizer else ""


ENDPOINT = Endpoint("/v1/completions", CompletionBody, complete)
