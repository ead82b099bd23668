"""Generating text for a request of any API: limits, tokenising, running and counting tokens.

There is one output path. A route renders each output as it would for a stream; a whole response is
the case where every prompt has a single output, which holds everything.
"""

from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing
from typing import Any, TypeVar

from msgspec import Struct

from octavo.core.outputs import RequestOutput
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue, PromptTooLong
from octavo.frontend.inputs.prompt_fields import has_media
from octavo.frontend.inputs.requests import CheckedParams, PreparedRequest
from octavo.frontend.outputs.builder import RequestFault
from octavo.server.bodies import Json
from octavo.server.constraints import Constraint, blaming
from octavo.server.context import RequestContext
from octavo.server.service import Service

T = TypeVar("T")


class Usage(Struct, frozen=True):
    """A request's token counts so far, over all of its prompts."""

    prompt_tokens: int
    cached_tokens: int
    """The part of `prompt_tokens` that came from the prefix cache."""
    generated_tokens: int
    """Includes the samples that `best_of` generated and did not return."""


class GenerationOptions:
    """What a client asked for beside its prompts, checked against the server's limits.

    `sampling` holds the keywords of `SamplingParams` that the client gave, and no defaults. With
    `clamp`, a `max_tokens` that does not fit beside the prompt is lowered, and not refused.
    """

    def __init__(
        self,
        service: Service,
        sampling: Json,
        stream: bool,
        cache_salt: str | None = None,
        clamp: bool = False,
    ) -> None:
        self.sampling = sampling
        self.stream = stream
        self.cache_salt = cache_salt
        self.clamp = clamp
        n = sampling.get("n", 1)
        largest = "best_of" if sampling.get("best_of", n) > n else "n"
        if stream and "prompt_logprobs" in sampling:
            raise InvalidValue("prompt_logprobs cannot be streamed; drop stream", "prompt_logprobs")
        if stream and largest == "best_of":
            raise InvalidValue("best_of over n cannot be streamed; drop stream", "best_of")
        self.samples: int = sampling.get(largest, 1)
        """The samples to generate for each prompt, returned or not."""
        if self.samples > (limit := service.options.max_n):
            raise InvalidValue(
                f"{largest}={self.samples} is over the limit of {limit} (max_n); ask for fewer",
                largest,
            )
        stop, limit = sampling.get("stop"), service.options.max_stop_strings
        if isinstance(stop, list) and len(stop) > limit:
            raise InvalidValue(
                f"stop has over {limit} strings (max_stop_strings); send fewer", "stop"
            )


async def prepare(
    context: RequestContext,
    options: GenerationOptions,
    prompts: Sequence[Prompt],
    constraint: Constraint | None,
    **settings: Any,
) -> list[PreparedRequest]:
    """Check and tokenise all prompts before any starts.

    `settings` are keywords of `SamplingParams`. They override the client's, which override the
    model's defaults.
    """
    service = context.service
    service.llm.streams.check_open()
    settings["structured_outputs"] = constraint.params if constraint else None
    settings = service.llm.requests.defaults.fill_in(options.sampling | settings)
    context.reserve(len(prompts) * max(options.samples, settings.get("best_of", 1)))
    prompts = [await service.llm.requests.processor.download(prompt) for prompt in prompts]
    work = _prepare(context, options, prompts, settings)
    if constraint is None:
        pool = service.media_pool if any(map(has_media, prompts)) else context.pool
        return await pool.collect(work)
    with blaming(constraint.field):
        return await service.grammar_pool.collect(work)


def _prepare(
    context: RequestContext, options: GenerationOptions, prompts: Sequence[Prompt], settings: Json
) -> Iterator[PreparedRequest]:
    llm = context.service.llm
    longest = llm.requests.limits.max_length
    kind = RequestOutputKind.DELTA if options.stream else RequestOutputKind.FINAL_ONLY
    params = SamplingParams(**settings, output_kind=kind)
    # Offline, the end of the context cuts an answer short. Most clients expect a refusal.
    asked = 0 if options.clamp else options.sampling.get("max_tokens", 0)
    shares_context = not llm.requests.limits.max_source_length  # An encoder has its own.
    if params.truncate_prompt_tokens == -1 and 0 < asked < longest and shares_context:
        params.truncate_prompt_tokens = longest - asked
    checked_params = llm.requests.check_params(params, context.tenant)._replace(clamp=options.clamp)
    listed = _listed_tokens(checked_params)
    room = context.service.options.max_request_tokens
    for prompt in context.salted(prompts, options.cache_salt):
        prepared = llm.prepare(prompt, checked_params, context.adapter, context.priority)
        if (length := len(prepared.request.prompt)) + asked > longest:
            raise PromptTooLong(
                longest,
                f"the prompt has {length} and max_tokens asks for {asked} more; shorten either",
                "max_tokens",
                length,
            )
        # The prompt's cost in memory, in tokens. A small body can multiply into a great many.
        scored = length * (1 + (params.prompt_logprobs or 0))
        room -= (scored + listed) * params.candidates + len(prepared.encoder_tokens or ())
        if room < 0:
            raise InvalidValue(
                "prompt tokens times logprobs, with the lists of tokens, times n are over "
                f"{context.service.options.max_request_tokens} (max_request_tokens); ask for less",
                "prompt",
            )
        yield prepared


def _listed_tokens(settings: CheckedParams) -> int:
    """The tokens in the lists that apply to each sample."""
    sampling = settings.sampling
    lists = settings.params.stop_token_ids, sampling.logit_bias, sampling.allowed_tokens
    return sum(len(each or ()) for each in (*lists, *sampling.bad_words))


class Generation:
    """The prepared prompts of one request. Nothing starts until `run` is iterated."""

    def __init__(
        self,
        context: RequestContext,
        options: GenerationOptions,
        batch: list[PreparedRequest],
        constraint: Constraint | None,
    ) -> None:
        self._context = context
        self._options = options
        self._batch = batch
        self._constraint = constraint
        self._begun: set[tuple[int, int]] = set()
        """The samples that have had an output, each as its prompt's position and its index."""

    async def run(
        self, render: Callable[[int, RequestOutput, Usage], T]
    ) -> AsyncGenerator[T, None]:
        """Yield what `render` makes of each output, its prompt's position and the usage so far.

        `render` gets one output at a time, and a large one on a thread. Closing aborts the rest.
        """
        context, batch = self._context, self._batch
        prompt = sum(len(each.request.prompt) + len(each.encoder_tokens or ()) for each in batch)
        params = batch[0].params  # All prompts have the same.
        has_logprobs = params.logprobs is not None or params.prompt_logprobs is not None
        cached = generated = 0
        cached_by_prompt = [0] * len(batch)
        async with aclosing(context.service.llm.streams.run(batch, context.arrival)) as outputs:
            try:
                async for position, output, unreturned in outputs:
                    tokens = 0
                    for sample in output.outputs:
                        tokens += len(sample.token_ids)
                    generated += tokens + unreturned
                    if output.num_cached_tokens != cached_by_prompt[position]:
                        cached_by_prompt[position] = output.num_cached_tokens
                        cached = sum(cached_by_prompt)
                    usage = Usage(prompt, cached, generated)
                    entries = self._entries(position, output, tokens) if has_logprobs else tokens
                    if pool := context.pool_for_output(entries):
                        yield await pool.run(render, position, output, usage)
                    else:
                        yield render(position, output, usage)
            except RequestFault as error:
                if field := self._restricting_field():  # Clients would try a 500 again, in vain.
                    raise InvalidValue(f"{field}: {error}", field) from None
                raise

    def _restricting_field(self) -> str | None:
        """A request field that rules out tokens, and so may leave none."""
        for name in "allowed_token_ids", "bad_words":
            if self._options.sampling.get(name):
                return name
        return self._constraint.field if self._constraint else None

    def _entries(self, position: int, output: RequestOutput, tokens: int) -> int:
        """The tokens and logprobs to render. Each sample's first output may repeat the prompt."""
        params = self._batch[position].params
        entries = tokens * (1 + (params.logprobs or 0))
        if params.prompt_logprobs is not None:
            new = {(position, sample.index) for sample in output.outputs} - self._begun
            self._begun |= new
            length = len(self._batch[position].request.prompt)
            entries += len(new) * length * (1 + params.prompt_logprobs)
        return entries
