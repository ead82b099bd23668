"""Streaming generation for asyncio."""

import asyncio
import gc
import itertools
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import suppress
from typing import Any

from octavo.core.messages import Abort, Delta
from octavo.core.options import EngineOptions
from octavo.core.outputs import RequestOutput
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue
from octavo.frontend.base import Frontend
from octavo.frontend.engine_thread import EngineThread
from octavo.frontend.launch import start_engine
from octavo.frontend.outputs import GenerationError, OutputBuilder
from octavo.frontend.requests import Prepared


class _Stream:
    """An open request. Deltas merge in its builder, so a slow reader builds up no queue."""

    def __init__(self, prepared: Prepared) -> None:
        self.prepared = prepared
        self.builder = OutputBuilder(prepared)
        self.loop = asyncio.get_running_loop()
        self.changed = asyncio.Event()
        self.error: GenerationError | None = None

    def add(self, delta: Delta) -> Abort | None:
        self.changed.set()
        try:
            return self.builder.add(delta)
        except GenerationError as error:
            self.error = error
            return Abort(delta.request_id)


class AsyncLLM(Frontend):
    """Like `LLM`, but requests come and go at any time, and are batched as they do."""

    _engine: EngineThread | None

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as `sampling_params.output_kind` says. Leaving early aborts the request."""
        # The engine gets an id of ours, so that a user may reuse one while its last deltas arrive.
        own_id = next(self._ids)
        name = own_id if request_id is None else request_id
        prepared = await asyncio.to_thread(self.requests.prepare, own_id, prompt, sampling_params)
        if self._engine is None:
            raise RuntimeError("this AsyncLLM is closed; make a new one")
        if name in self._named:
            raise InvalidValue(f"request_id {name!r} is in use; choose another", "request_id")
        stream = self._streams[own_id] = self._named[name] = _Stream(prepared)
        self._engine.send(prepared.request)
        kind, finished = prepared.params.output_kind, False
        try:
            while not finished:
                await stream.changed.wait()
                stream.changed.clear()
                if stream.error:
                    raise stream.error
                finished = stream.builder.finished
                if finished or kind is not RequestOutputKind.FINAL_ONLY:
                    delta = kind is RequestOutputKind.DELTA
                    output = stream.builder.news() if delta else stream.builder.whole()
                    output.request_id = name
                    yield output
        finally:
            del self._streams[own_id], self._named[name]
            if not finished:
                self._send(Abort(own_id))

    async def abort(self, request_id: str) -> None:
        """End a request. Its last output has the finish reason "abort"."""
        if stream := self._named.get(request_id):
            request = stream.prepared.request
            self._send(Abort(request.id))
            for index in range(len(request.seeds)):
                stream.add(Delta(request.id, index, finish_reason="abort"))

    async def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self.requests.tokenizer.hf

    def close(self) -> None:
        engine, self._engine = self._engine, None
        if engine:
            engine.close()
            gc.collect()

    shutdown = close

    def _start_engine(self, options: EngineOptions) -> Limits:
        self._ids = map("octavo-{}".format, itertools.count())
        self._streams: dict[str, _Stream] = {}
        self._named: dict[str, _Stream] = {}
        engine = start_engine(options)
        self._engine = EngineThread(engine, self._deliver)
        return engine.limits

    def _send(self, abort: Abort) -> None:
        if self._engine:
            self._engine.send(abort)

    def _deliver(self, deltas: list[Delta]) -> None:
        """On the engine's thread: wake each event loop once for a whole step."""
        by_loop = defaultdict(list)
        for delta in deltas:
            if stream := self._streams.get(delta.request_id):
                by_loop[stream.loop].append((stream, delta))
        for loop, received in by_loop.items():
            with suppress(RuntimeError):  # The loop has closed.
                loop.call_soon_threadsafe(self._dispatch, received)

    def _dispatch(self, received: list[tuple[_Stream, Delta]]) -> None:
        for stream, delta in received:
            if abort := stream.add(delta):
                self._send(abort)
