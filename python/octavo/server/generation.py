"""What completions and chat share: sampling options, usage, and the envelope around choices.

There is one output path. A route turns each output into choices, as for a stream; a whole response
is the case where every request has a single output, which holds everything.
"""

import time
from collections.abc import AsyncGenerator, Callable, Iterable, Iterator, Sequence
from contextlib import aclosing
from operator import itemgetter
from typing import Any

import msgspec

from octavo.core.outputs import CompletionOutput, RequestOutput
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.inputs.processors.text import has_media
from octavo.frontend.inputs.requests import Prepared, Settings
from octavo.frontend.outputs.builder import DeadEnd
from octavo.server.bodies import GenerationBody, Json, StreamOptions
from octavo.server.context import RequestContext
from octavo.server.endpoint import Events
from octavo.server.openai.constraints import blaming

Choices = Callable[[RequestOutput], Iterable[Json]]
"""Turns the successive outputs of one prompt into choices."""

_Encoded = list[tuple[int, msgspec.Raw]]
"""Choices as JSON, each with its index."""


async def prepare(
    context: RequestContext, body: GenerationBody, prompts: Sequence[Prompt], **settings: Any
) -> list[Prepared]:
    """Check and tokenise all prompts before any starts.

    `settings` are keywords of `SamplingParams`. They override the body's, which override the
    model's defaults.
    """
    service = context.service
    service.llm.streams.check_engine()
    if body.stream_options and not body.stream:
        raise InvalidValue("stream_options needs stream=true", "stream_options")
    if body.stream and "prompt_logprobs" in body.sampling:
        raise InvalidValue("prompt_logprobs cannot be streamed; drop stream", "prompt_logprobs")
    n, limit = body.sampling.get("n", 1), service.options.max_n
    if body.stream and body.sampling.get("best_of", n) > n:
        raise InvalidValue("best_of over n cannot be streamed; drop stream", "best_of")
    name = "best_of" if body.sampling.get("best_of", n) > n else "n"
    if (n := body.sampling.get(name, 1)) > limit:
        raise InvalidValue(f"{name}={n} is over the limit of {limit} (max_n); ask for fewer", name)
    stop, limit = body.sampling.get("stop"), service.options.max_stop_strings
    if isinstance(stop, list) and len(stop) > limit:
        raise InvalidValue(f"stop has over {limit} strings (max_stop_strings); send fewer", "stop")
    settings.setdefault("structured_outputs", body.constraint())
    settings = service.llm.requests.defaults.under(body.sampling | settings)
    context.reserve(len(prompts) * max(n, settings.get("best_of", n)))
    prompts = [await service.llm.requests.processor.download(prompt) for prompt in prompts]
    if settings["structured_outputs"] is None:
        pool = service.media_pool if any(map(has_media, prompts)) else context.pool
        return await pool.collect(_prepare(context, body, prompts, settings))
    with blaming(body.constraint_field or "tools"):
        return await service.grammar_pool.collect(_prepare(context, body, prompts, settings))


def _prepare(
    context: RequestContext, body: GenerationBody, prompts: Sequence[Prompt], settings: Json
) -> Iterator[Prepared]:
    llm = context.service.llm
    longest = llm.requests.limits.max_length
    kind = RequestOutputKind.DELTA if body.stream else RequestOutputKind.FINAL_ONLY
    params = SamplingParams(**settings, output_kind=kind)
    # Offline, the end of the context cuts an answer short. Clients expect a refusal.
    asked = body.sampling.get("max_tokens", 0)
    shares_context = not llm.requests.limits.max_source_length  # An encoder has its own.
    if params.truncate_prompt_tokens == -1 and 0 < asked < longest and shares_context:
        params.truncate_prompt_tokens = longest - asked
    settled = llm.requests.settle(params, context.tenant)
    listed = _listed(settled)
    room = context.service.options.max_request_tokens
    for prompt in context.salted(prompts, body.cache_salt):
        prepared = llm.prepare(prompt, settled, context.adapter)
        if (length := len(prepared.request.prompt)) + asked > longest:
            raise PromptTooLong(
                longest,
                f"the prompt has {length} and max_tokens asks for {asked} more; shorten either",
                "max_tokens",
            )
        # What it costs in memory, in tokens. A small body can multiply into a great many.
        scored = length * (1 + (params.prompt_logprobs or 0))
        room -= (scored + listed) * params.candidates + len(prepared.encoder_tokens or ())
        if room < 0:
            raise InvalidValue(
                "prompt tokens times logprobs, with the lists of tokens, times n are over "
                f"{context.service.options.max_request_tokens} (max_request_tokens); ask for less",
                "prompt",
            )
        yield prepared


def _listed(settings: Settings) -> int:
    """The tokens in the lists that apply to each sample."""
    sampling = settings.sampling
    lists = settings.params.stop_token_ids, sampling.logit_bias, sampling.allowed_tokens
    return sum(len(each or ()) for each in (*lists, *sampling.bad_words))


def encoded(value: Any) -> msgspec.Raw:
    """A large part of a response, which the event loop then only has to copy."""
    return msgspec.Raw(msgspec.json.encode(value))


def _written(choices: Choices, output: RequestOutput) -> _Encoded:
    """One at a time: to encode, collect or free the objects of all would hold the GIL for long."""
    return [(choice["index"], encoded(choice)) for choice in choices(output)]


def ending(sample: CompletionOutput, body: GenerationBody) -> Json:
    """The fields that every kind of choice has."""
    fields: Json = {"finish_reason": sample.finish_reason, "stop_reason": sample.stop_reason}
    return fields | {"token_ids": sample.token_ids} if body.return_token_ids else fields


class Generation:
    """Prepared requests, as one response. Nothing starts until it is read."""

    def __init__(
        self,
        context: RequestContext,
        body: GenerationBody,
        batch: list[Prepared],
        choices: Sequence[Choices],
    ) -> None:
        self._context = context
        self._body = body
        self._batch = batch
        self._choices = choices
        self._prompt_tokens = sum(
            len(each.request.prompt) + len(each.encoder_tokens or ()) for each in batch
        )
        self._completion_tokens = 0
        self._cached_tokens: dict[int, int] = {}
        self._begun: set[tuple[int, int]] = set()

    async def whole(self, id_prefix: str, kind: str) -> Json:
        async with aclosing(self._run()) as pieces:
            indexed = [choice async for piece in pieces for choice in piece]
        choices = [choice for _, choice in sorted(indexed, key=itemgetter(0))]
        return self._envelope(id_prefix, kind) | {"choices": choices, "usage": self._usage()}

    async def stream(self, id_prefix: str, kind: str) -> Events:
        envelope = self._envelope(id_prefix, kind)
        options = self._body.stream_options or StreamOptions()
        async with aclosing(self._run()) as pieces:
            async for piece in pieces:
                for _, choice in piece:
                    chunk = envelope | {"choices": [choice]}
                    if options.include_usage:
                        chunk["usage"] = self._usage() if options.continuous_usage_stats else None
                    yield chunk
        if options.include_usage:
            yield envelope | {"choices": [], "usage": self._usage()}

    async def _run(self) -> AsyncGenerator[_Encoded, None]:
        context = self._context
        async with aclosing(
            context.service.llm.streams.run(self._batch, context.arrival)
        ) as outputs:
            try:
                async for position, output, unreturned in outputs:
                    samples = output.outputs
                    self._cached_tokens[position] = output.num_cached_tokens
                    # OpenAI counts every sample that `best_of` draws.
                    self._completion_tokens += unreturned + sum(len(s.token_ids) for s in samples)
                    entries = sum(self._entries(position, sample) for sample in samples)
                    choices = self._choices[position]
                    if pool := context.pool_for_output(entries):
                        yield await pool.run(_written, choices, output)
                    else:
                        yield _written(choices, output)
            except DeadEnd as error:
                if field := self._restriction():  # Clients would try a 500 again, in vain.
                    raise InvalidValue(f"{field}: {error}", field) from None
                raise

    def _restriction(self) -> str | None:
        """A field that rules out tokens, and so may leave none."""
        for name in "allowed_token_ids", "bad_words":
            if self._body.sampling.get(name):
                return name
        return (self._body.constraint_field or "tools") if self._batch[0].request.grammar else None

    def _entries(self, position: int, sample: CompletionOutput) -> int:
        """The tokens and logprobs in a piece. Each sample's first may repeat the whole prompt."""
        prepared = self._batch[position]
        entries = len(sample.token_ids) * (1 + (prepared.params.logprobs or 0))
        if (count := prepared.params.prompt_logprobs) is not None:
            if (position, sample.index) not in self._begun:
                entries += len(prepared.request.prompt) * (1 + count)
            self._begun.add((position, sample.index))
        return entries

    def _envelope(self, id_prefix: str, kind: str) -> Json:
        return {
            "id": f"{id_prefix}-{self._context.id}",
            "object": kind,
            "created": int(time.time()),
            "model": self._body.model or self._context.service.names[0],
        }

    def _usage(self) -> Json:
        return {
            "prompt_tokens": self._prompt_tokens,
            "completion_tokens": self._completion_tokens,
            "total_tokens": self._prompt_tokens + self._completion_tokens,
            "prompt_tokens_details": {"cached_tokens": sum(self._cached_tokens.values())},
        }
