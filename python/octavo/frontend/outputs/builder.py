"""Deltas to a user's outputs. There is one path: a whole answer is its stream, joined."""

import time
from dataclasses import replace

from octavo.core.messages import Abort, Delta, TokenLogprobs
from octavo.core.outputs import (
    CompletionOutput,
    GenerationError,
    Logprob,
    LogprobsByToken,
    RequestOutput,
    RequestStateStats,
)
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.outputs.detokenizer import TextStream


class RequestFault(GenerationError):
    """The failure of one request through its own doing, while the others went on."""


class OutputBuilder:
    """Collects one request's deltas, and gives its `RequestOutput` whole or piece by piece."""

    def __init__(self, prepared: PreparedRequest) -> None:
        self._prepared = prepared
        self._samples = [_Sample(prepared, index) for index in range(len(prepared.request.seeds))]
        self._unfinished = len(self._samples)
        self._prompt_logprobs: list[LogprobsByToken | None] | None = None
        self._cached_tokens = 0
        self._pooled: bytes | None = None
        self._stats = RequestStateStats(time.time(), time.monotonic())

    @property
    def finished(self) -> bool:
        return not self._unfinished

    @property
    def returns_best(self) -> bool:
        """Whether only its best samples are returned, so that nothing is known before the end."""
        return len(self._samples) > self._prepared.params.n

    def num_sampled_tokens(self) -> int:
        """How many tokens all samples have so far, even the samples that are not returned."""
        return sum(len(sample.output.token_ids) for sample in self._samples)

    def add(self, delta: Delta) -> Abort | None:
        """Take in a delta. If a stop string ends its sample, return an abort for the engine."""
        if delta.error is not None:
            kind = GenerationError if delta.blameless else RequestFault
            raise kind(f"the request failed: {delta.error}")
        self._pooled = self._pooled or delta.pooled
        self._stats.scheduled_ts = self._stats.scheduled_ts or delta.started or 0.0
        if delta.cached_tokens is not None:
            self._cached_tokens = delta.cached_tokens
        if delta.prompt_logprobs is not None:
            self.add_prompt_logprobs(delta.prompt_logprobs)
        sample = self._samples[delta.index]
        if sample.output.finished():
            return None
        before = len(sample.output.token_ids)
        sample.add(delta)
        if added := len(sample.output.token_ids) - before:
            stats = self._stats
            stats.num_generation_tokens += added
            stats.last_token_ts = time.monotonic()
            stats.first_token_ts = stats.first_token_ts or stats.last_token_ts
        if not sample.output.finished():
            return None
        self._unfinished -= 1
        return None if delta.finish_reason else Abort(delta.request_id, delta.index)

    def add_prompt_logprobs(self, logprobs: list[TokenLogprobs]) -> None:
        """Take in the prompt's logprobs. That takes seconds with many tokens and top logprobs."""
        prepared, count = self._prepared, self._prepared.params.prompt_logprobs
        scored = zip(prepared.request.prompt[1:], logprobs, strict=True)
        self._prompt_logprobs = [None, *(_logprobs(prepared, *each, count) for each in scored)]

    def whole(self) -> RequestOutput:
        """The output with everything so far."""
        samples = self._samples
        if self.returns_best:
            samples = sorted(samples, key=lambda sample: -sample.total)[: self._prepared.params.n]
        outputs = [replace(sample.since(0, 0), index=i) for i, sample in enumerate(samples)]
        return self._output(outputs, self._prompt_logprobs)

    def take_new(self) -> RequestOutput:
        """The output since the last call. Samples with nothing new are left out."""
        outputs = [new for sample in self._samples if (new := sample.take_new())]
        prompt_logprobs, self._prompt_logprobs = self._prompt_logprobs, None
        return self._output(outputs, prompt_logprobs)

    def _output(
        self, outputs: list[CompletionOutput], prompt_logprobs: list[LogprobsByToken | None] | None
    ) -> RequestOutput:
        return RequestOutput(
            request_id=self._prepared.request.id,
            prompt=self._prepared.prompt,
            prompt_token_ids=self._prepared.request.prompt,
            prompt_logprobs=prompt_logprobs,
            outputs=outputs,
            finished=self.finished,
            num_cached_tokens=self._cached_tokens,
            encoder_prompt=self._prepared.encoder_prompt,
            encoder_prompt_token_ids=self._prepared.encoder_tokens,
            pooled=self._pooled,
            lora_request=self._prepared.lora_request,
            metrics=self._stats,
        )


class _Sample:
    """One of a request's `n` completions, as it grows."""

    def __init__(self, prepared: PreparedRequest, index: int) -> None:
        self._prepared = prepared
        params, tokenizer = prepared.params, prepared.tokenizer
        scored = params.logprobs is not None
        self.output = CompletionOutput(
            index, "", [], 0.0 if scored else None, [] if scored else None
        )
        self.output.lora_request = prepared.lora_request
        self._stream = tokenizer and TextStream(
            tokenizer,
            prepared.request.prompt,
            params,
            prepared.stops,
            prepared.markers,
            prepared.syntax,
        )
        self.total = 0.0
        self._pieces: list[str] = []
        self._reported = 0, 0, False  # How many pieces and tokens, and whether the end.

    def add(self, delta: Delta) -> None:
        output, stream = self.output, self._stream
        for i, token in enumerate(delta.tokens):
            self._add_token(token, delta.logprobs[i] if delta.logprobs else None)
            output.num_accepted_draft_tokens += i < delta.accepted_drafts
            if stream and stream.stopped_by:
                output.finish_reason, output.stop_reason = "stop", stream.stopped_by
                return
        output.finish_reason = delta.finish_reason
        if delta.finish_reason and stream:
            self._pieces.append(stream.finish())

    def since(self, piece: int, token: int) -> CompletionOutput:
        output = self.output
        return replace(
            output,
            text="".join(self._pieces[piece:]),
            token_ids=output.token_ids[token:],
            logprobs=None if output.logprobs is None else output.logprobs[token:],
        )

    def take_new(self) -> CompletionOutput | None:
        before = self._reported
        self._reported = len(self._pieces), len(self.output.token_ids), self.output.finished()
        return self.since(*before[:2]) if self._reported != before else None

    def _add_token(self, token: int, score: TokenLogprobs | None) -> None:
        output, params = self.output, self._prepared.params
        output.token_ids.append(token)
        self.total += score.logprob if score else 0
        if score and output.logprobs is not None:
            output.logprobs.append(_logprobs(self._prepared, token, score, params.logprobs))
            output.cumulative_logprob = self.total
        stops = token in self._prepared.request.sampling.stop_tokens
        if stops and token in (params.stop_token_ids or ()):
            output.stop_reason = token
        if self._stream and (params.include_stop_str_in_output or not stops):
            may_stop = len(output.token_ids) > params.min_tokens
            self._pieces.append(self._stream.push(token, may_stop))


def _logprobs(
    prepared: PreparedRequest, token: int, score: TokenLogprobs, count: int | None
) -> LogprobsByToken:
    def entry(token: int, logprob: float, rank: int) -> Logprob:
        piece = prepared.tokenizer.token_bytes(token) if prepared.tokenizer else None
        return Logprob(logprob, rank, None if piece is None else piece.decode(errors="replace"))

    entries = {token: entry(token, score.logprob, score.rank)}
    top = zip(score.top_tokens[:count], score.top_logprobs, strict=False)
    for rank, (other, logprob) in enumerate(top, 1):
        if other != token:
            entries[other] = entry(other, logprob, rank)
    return entries
