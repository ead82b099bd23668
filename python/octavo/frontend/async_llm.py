"""Streaming generation for asyncio."""

import asyncio
import gc
import itertools
import time
from collections.abc import AsyncGenerator, Iterable, Sequence
from contextlib import aclosing
from typing import Any

from octavo.core.lora_request import LoRARequest
from octavo.core.messages import ResetPrefixCache
from octavo.core.options import EngineOptions
from octavo.core.outputs import EmbeddingRequestOutput, RequestOutput
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue, checked
from octavo.frontend.base import Frontend
from octavo.frontend.client.base import EngineClient
from octavo.frontend.client.engine_thread import EngineThread
from octavo.frontend.client.replicas import engine_processes
from octavo.frontend.client.rollouts import PauseMode, Rollouts
from octavo.frontend.client.streams import Streams
from octavo.frontend.inputs.lora import AnyAdapter
from octavo.frontend.inputs.pooling import PoolingTask
from octavo.frontend.inputs.requests import CheckedParams, PreparedRequest
from octavo.frontend.training import Tag, Training, Weights

_STEP_TIMEOUT = 300


class AsyncLLM(Frontend):
    """A model for asyncio. Unlike with `LLM`, requests join and leave the batch at any time."""

    _client: EngineClient | None = None

    @classmethod
    def over(cls, client: EngineClient, options: EngineOptions) -> "AsyncLLM":
        """An `AsyncLLM` for an engine that the caller has started, and `client` reaches."""
        llm = cls.__new__(cls)
        llm._client = client
        llm._open(options, engine_is_started=True)
        return llm

    async def generate(
        self,
        prompt: Prompt,
        sampling_params: SamplingParams | None = None,
        request_id: str | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> AsyncGenerator[RequestOutput, None]:
        """Yield outputs as `sampling_params.output_kind` says. Leaving early aborts the request."""
        arrival, engine_id = time.monotonic(), next(self._ids)
        name = engine_id if request_id is None else request_id
        if name in self._engine_ids:
            raise InvalidValue(f"request_id {name!r} is in use; choose another", "request_id")
        self._engine_ids[name] = engine_id
        try:
            prepared = await asyncio.to_thread(
                lambda: self.adapters.attach(
                    self.requests.prepare(engine_id, prompt, sampling_params), lora_request
                )
            )
            prepared = self.requests.prioritise(prepared, priority)
            if name in self._aborted:  # While it was being tokenised.
                asyncio.get_running_loop().call_soon(self.streams.abort, engine_id)
            async with aclosing(self.streams.run([prepared], arrival)) as outputs:
                async for _, output, _ in outputs:
                    output.request_id = name
                    yield output
        finally:
            del self._engine_ids[name]
            self._aborted.discard(name)

    async def embed(
        self,
        prompt: Prompt,
        pooling_params: PoolingParams | None = None,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> EmbeddingRequestOutput:
        """Embed one prompt. Cancelling the call aborts the request."""
        arrival, params = time.monotonic(), pooling_params or PoolingParams()
        prepared = await asyncio.to_thread(
            self.prepare_pooling, self.embedder, prompt, params, lora_request, priority
        )
        (output,) = await self.streams.finish([prepared], arrival)
        return self.embedder.output(output, params)

    def prepare_pooling(
        self,
        task: PoolingTask,
        prompt: Prompt,
        params: PoolingParams,
        adapter: AnyAdapter = None,
        priority: int = 0,
    ) -> PreparedRequest:
        """Tokenise and check a request to embed or classify, as `prepare` does."""
        prepared = task.prepare(next(self._ids), prompt, params)
        return self.requests.prioritise(self.adapters.attach(prepared, adapter), priority)

    def prepare(
        self,
        prompt: Prompt,
        params: CheckedParams | SamplingParams,
        adapter: AnyAdapter = None,
        priority: int = 0,
    ) -> PreparedRequest:
        """Tokenise and check a request for `streams.run`. This may be slow: use a thread."""
        # The engine gets an id of ours, so that a user may reuse one while its last deltas arrive.
        prepared = self.requests.prepare(next(self._ids), prompt, params)
        return self.requests.prioritise(self.adapters.attach(prepared, adapter), priority)

    async def abort(self, request_id: str | Iterable[str]) -> None:
        """End one request or several. The last output of each has the finish reason "abort"."""
        for name in [request_id] if isinstance(request_id, str) else request_id:
            if engine_id := self._engine_ids.get(name):
                self._aborted.add(name)
                self.streams.abort(engine_id)

    async def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached prefix, on every replica, and return whether that was done.

        An engine that is running requests keeps its cache, unless `reset_running_requests` has
        them compute their tokens again. Host memory and the disk are always cleared too.
        """
        checked("reset_connector", reset_connector, bool)
        preempt = checked("reset_running_requests", reset_running_requests, bool)
        return await self.streams.controls.run(ResetPrefixCache(preempt))

    async def load_weights(self, weights: Weights) -> None:
        """Replace weights on every replica, as `LLM.load_weights` does.

        Unless the engine is paused, running requests end first, and new ones wait meanwhile.
        """
        await self.rollouts.load_weights(weights)

    async def pause_generation(
        self, *, mode: PauseMode = "abort", clear_cache: bool = True
    ) -> None:
        """Stop stepping until `resume_generation`. New requests wait."""
        await self.rollouts.pause(mode, clear_cache)

    async def resume_generation(self) -> None:
        await self.rollouts.resume()

    async def is_paused(self) -> bool:
        return self.rollouts.paused

    async def sleep(self, level: int = 1, mode: PauseMode = "abort") -> None:
        """Give memory back, as `LLM.sleep` does. `mode` is that of a pause."""
        await self.rollouts.sleep(level, mode)

    async def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        await self.rollouts.wake_up(tags)

    async def is_sleeping(self) -> bool:
        return bool(self.rollouts.training.asleep)

    async def check_health(self) -> None:
        """Raise if the engine can no longer answer."""
        self.streams.check_engine()

    @property
    def errored(self) -> bool:
        """Whether `check_health` would raise."""
        return self.streams.failure is not None

    async def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return await asyncio.to_thread(self.requests.tokenizer.original)

    def close(self) -> None:
        client, self._client = self._client, None
        if client:
            self.streams.on_failure("this AsyncLLM is closed; make a new one")
            client.close()
            gc.collect()

    shutdown = close

    def _start_engine(self, options: EngineOptions) -> Limits:
        options.parallel.check_driven()
        self._ids = map("octavo-{}".format, itertools.count())
        self._engine_ids: dict[str, str] = {}
        self._aborted: set[str] = set()
        if self._client is None and options.parallel.data_parallel_size > 1:
            self._client = engine_processes(options, _STEP_TIMEOUT)
        self._client = self._client or EngineThread(options, self._grammars)
        self.streams = Streams(self._client.send)
        is_local = isinstance(self._client, EngineThread) and not options.parallel.has_workers
        self.rollouts = Rollouts(self.streams, Training(options, is_local))
        return self._client.open(self.streams)


AsyncLLMEngine = AsyncLLM
