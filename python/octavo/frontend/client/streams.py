"""The open requests of an `AsyncLLM`: reports come in on a thread, outputs leave on event loops."""

import asyncio
import time
from collections import defaultdict
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence
from contextlib import aclosing, suppress
from dataclasses import dataclass
from typing import NamedTuple, Protocol

from octavo.core.messages import (
    Abort,
    Delta,
    EngineInput,
    EngineStats,
    Report,
    Request,
    TokenLogprobs,
)
from octavo.core.outputs import GenerationError, RequestOutput
from octavo.core.sampling_params import RequestOutputKind
from octavo.frontend.client.controls import Controls
from octavo.frontend.inputs.requests import PreparedRequest
from octavo.frontend.outputs.builder import OutputBuilder


class EngineUnavailable(GenerationError):
    """An error that says that the engine has died, stalled or been closed for good."""


@dataclass
class Timeline:
    """When things happened to a request, by `time.monotonic`, and on which replica."""

    arrival: float
    sent: float
    """When it had been tokenised, and joined the queue."""
    started: float | None = None
    first_token: float | None = None
    replica: int = 0


class Observer(Protocol):
    """A receiver of each request's progress, for metrics."""

    def prompt_done(self, timeline: Timeline, tokens: int, cached: int) -> None: ...

    def generated(
        self, timeline: Timeline, tokens: int, seconds_since_last: float | None
    ) -> None: ...

    def request_done(
        self, timeline: Timeline, request: Request, output: RequestOutput, tokens: int
    ) -> None: ...


class StreamOutput(NamedTuple):
    """One output of `Streams.run`."""

    position: int
    """The index of the output's request in the batch."""
    output: RequestOutput
    unreturned_tokens: int = 0
    """The tokens of the samples that `best_of` generated and left out."""


class _Consumer:
    """The task that awaits some requests, and which of those have new output."""

    def __init__(self, arrival: float) -> None:
        self.arrival = arrival
        self.loop = asyncio.get_running_loop()
        self.wake = asyncio.Event()
        self.changed: dict[_Stream, None] = {}
        self.error: GenerationError | None = None

    def fail(self, error: GenerationError) -> None:
        self.error = error
        self.wake.set()


class _Stream:
    """An open request. Deltas merge in its builder, so a slow consumer builds up no queue."""

    def __init__(self, prepared: PreparedRequest, position: int, consumer: _Consumer) -> None:
        self.prepared = prepared
        self.position = position
        self.consumer = consumer
        self.timeline = Timeline(consumer.arrival, time.monotonic())
        self.builder = OutputBuilder(prepared)
        self.kind = (
            RequestOutputKind.FINAL_ONLY
            if self.builder.returns_best
            else prepared.params.output_kind
        )
        self.last_delta_at: dict[int, float] = {}
        """When each sample last got a delta."""
        self.prompt_logprobs: list[TokenLogprobs] | None = None
        """Prompt logprobs, held until the consumer can give them to the builder on a thread."""
        self.tokens_due = 0
        """How many more tokens the next output waits for, by `stream_interval`."""

    @property
    def has_output(self) -> bool:
        # The first sample brings the prompt's logprobs, so no other's output may overtake it.
        final_only = self.kind is RequestOutputKind.FINAL_ONLY
        is_due = not final_only and 0 in self.last_delta_at and self.tokens_due <= 0
        return is_due or self.builder.finished

    def next_output(self) -> StreamOutput:
        builder, self.tokens_due = self.builder, self.prepared.params.stream_interval or 0
        if self.kind is RequestOutputKind.DELTA:
            return StreamOutput(self.position, builder.take_new())
        output = builder.whole()
        returned = sum(len(sample.token_ids) for sample in output.outputs)
        return StreamOutput(self.position, output, builder.num_sampled_tokens() - returned)


class Streams:
    """The `Listener` of an `AsyncLLM`, which turns reports into each request's outputs."""

    def __init__(self, send: Callable[[EngineInput], None]) -> None:
        self._send = send
        self._open: dict[str, _Stream] = {}
        self.refusal: str | None = None
        """Why the engine takes no request for now, though it is well."""
        self.controls = Controls(send, self.check_engine)
        self.observer: Observer | None = None
        self.engine_stats: dict[int, EngineStats] = {}
        """The last figures of each replica."""
        self.restart_barriers: set[str] = set()
        """Add a reason here before making a change to the engine that a restart would undo."""
        self.failure: str | None = None

    @property
    def stats(self) -> EngineStats:
        """The figures of all replicas together."""
        return sum(list(self.engine_stats.values()), EngineStats())

    def open_requests(self) -> Iterator[tuple[Request, bool]]:
        """Each open request, and whether it has had any output."""
        for stream in list(self._open.values()):
            yield stream.prepared.request, bool(stream.last_delta_at)

    def check_engine(self) -> None:
        if self.failure:
            raise EngineUnavailable(self.failure)

    def check_open(self) -> None:
        """Raise if a new request would be turned away."""
        self.check_engine()
        if self.refusal:
            raise EngineUnavailable(self.refusal)

    async def run(
        self, batch: Sequence[PreparedRequest], arrival: float
    ) -> AsyncGenerator[StreamOutput, None]:
        """Yield outputs as they come. Closing aborts what is left."""
        consumer = _Consumer(arrival)
        left = {each.request.id: _Stream(each, i, consumer) for i, each in enumerate(batch)}
        self._open.update(left)
        try:
            self.check_open()  # Only now: a later failure will find these streams.
            for each in batch:
                self._send(each.request)
            while left:
                if not (consumer.changed or consumer.error):
                    consumer.wake.clear()
                    await consumer.wake.wait()
                if consumer.error:
                    raise consumer.error
                stream = next(iter(consumer.changed))
                if (logprobs := stream.prompt_logprobs) is not None:
                    stream.prompt_logprobs = None
                    await asyncio.to_thread(stream.builder.add_prompt_logprobs, logprobs)
                del consumer.changed[stream]
                if stream.builder.finished:
                    del left[stream.prepared.request.id], self._open[stream.prepared.request.id]
                yield stream.next_output()
        finally:
            for request_id in left:
                self.abort(request_id)
                del self._open[request_id]

    async def finish(self, batch: Sequence[PreparedRequest], arrival: float) -> list[RequestOutput]:
        """The one output of each request, in the batch's order."""
        async with aclosing(self.run(batch, arrival)) as stream:
            outputs = {each.position: each.output async for each in stream}
        return [outputs[position] for position in range(len(batch))]

    def abort(self, request_id: str) -> None:
        if stream := self._open.get(request_id):
            self._send(Abort(request_id))
            for index in range(len(stream.prepared.request.seeds)):
                self._add(stream, Delta(request_id, index, finish_reason="abort"))

    def abort_all(self) -> None:
        for request_id in list(self._open):
            self.abort(request_id)

    def on_report(self, report: Report) -> None:
        """Hand the deltas over, waking each event loop once for a whole step."""
        self.engine_stats[report.replica] = report.stats
        by_loop = defaultdict(list)
        for delta in report.deltas:
            if stream := self._open.get(delta.request_id):
                stream.timeline.replica = report.replica
                by_loop[stream.consumer.loop].append((stream, delta))
        for loop, received in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._dispatch, received)
        if report.answer:
            self.controls.on_answer(report.answer)

    def on_failure(self, reason: str) -> None:
        self.failure = self.failure or reason
        self.engine_stats = {i: stats.totals() for i, stats in list(self.engine_stats.items())}
        self.controls.fail_all(EngineUnavailable(self.failure))
        for consumer in {stream.consumer for stream in list(self._open.values())}:
            with suppress(RuntimeError):
                consumer.loop.call_soon_threadsafe(consumer.fail, EngineUnavailable(self.failure))

    def _dispatch(self, received: list[tuple[_Stream, Delta]]) -> None:
        for stream, delta in received:
            self._add(stream, delta)

    def _add(self, stream: _Stream, delta: Delta) -> None:
        if stream.builder.finished:
            return
        if delta.prompt_logprobs is not None:
            stream.prompt_logprobs, delta.prompt_logprobs = delta.prompt_logprobs, None
        try:
            if abort := stream.builder.add(delta):
                self._send(abort)
        except GenerationError as error:
            stream.consumer.fail(error)
            return
        now = time.monotonic()
        if self.observer:
            _observe(self.observer, stream, delta, now)
        stream.last_delta_at[delta.index] = now
        stream.tokens_due -= len(delta.tokens)
        if stream.has_output:
            stream.consumer.changed[stream] = None
            stream.consumer.wake.set()


def _observe(observer: Observer, stream: _Stream, delta: Delta, now: float) -> None:
    timeline, request, builder = stream.timeline, stream.prepared.request, stream.builder
    if delta.cached_tokens is not None:
        timeline.started, timeline.first_token = delta.started, now
        observer.prompt_done(timeline, len(request.prompt), delta.cached_tokens)
    if delta.tokens:
        last = stream.last_delta_at.get(delta.index)
        observer.generated(timeline, len(delta.tokens), None if last is None else now - last)
    if builder.finished:
        observer.request_done(timeline, request, builder.whole(), builder.num_sampled_tokens())
