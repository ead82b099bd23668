"""An `LLM`'s engine, for a script that runs the step loop itself."""

from collections.abc import Iterable
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import octavo
from octavo.core.engine_args import EngineArgs
from octavo.core.lora_request import LoRARequest
from octavo.core.messages import Abort, Delta
from octavo.core.outputs import GenerationError, RequestOutput
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import RequestOutputKind, SamplingParams
from octavo.core.validation import InvalidValue
from octavo.engine.joint import AnyEngine
from octavo.frontend.configs import EngineConfig, ModelConfig
from octavo.frontend.outputs.builder import OutputBuilder

if TYPE_CHECKING:
    from octavo.frontend.llm import LLM


@dataclass
class _Open:
    name: str
    builder: OutputBuilder
    kind: RequestOutputKind
    has_begun: bool = False
    """Whether the first sample has had a delta. It brings the prompt's logprobs."""

    def output(self) -> RequestOutput | None:
        builder = self.builder
        final_only = self.kind is RequestOutputKind.FINAL_ONLY or builder.returns_best
        if not (builder.finished if final_only else self.has_begun):
            return None
        is_delta = self.kind is RequestOutputKind.DELTA and not final_only
        output = builder.take_new() if is_delta else builder.whole()
        output.request_id = self.name
        return output


class LLMEngine:
    """Call `add_request` at any time, and `step` for as long as it `has_unfinished_requests`."""

    def __init__(self, llm: "LLM") -> None:
        self._llm = llm
        self._open: dict[str, _Open] = {}
        self._engine_ids: dict[str, str] = {}
        self._held: list[Delta] = []

    @staticmethod
    def from_engine_args(engine_args: EngineArgs) -> "LLMEngine":
        """Load a model, and return its engine."""
        return octavo.LLM.from_engine_args(engine_args).llm_engine

    def add_request(
        self,
        request_id: str,
        prompt: Prompt,
        params: SamplingParams,
        *,
        lora_request: LoRARequest | None = None,
        priority: int = 0,
    ) -> str:
        """Queue a prompt, and return `request_id`."""
        if request_id in self._engine_ids:
            raise InvalidValue(f"request_id {request_id!r} is in use; choose another", "request_id")
        llm = self._llm
        prepared = llm.requests.prepare(next(llm._ids), prompt, params)
        prepared = llm.requests.prioritise(llm.adapters.attach(prepared, lora_request), priority)
        with self._engine() as engine:
            if not self._open:
                llm._resume(engine)
            engine.submit(prepared.request)
        self._engine_ids[request_id] = prepared.request.id
        self._open[prepared.request.id] = _Open(
            request_id, OutputBuilder(prepared), prepared.params.output_kind
        )
        return request_id

    def step(self) -> list[RequestOutput]:
        """Run one step, and return the outputs that it gave, as each `output_kind` says.

        A request that fails raises `GenerationError` here, and the next call goes on without it.
        """
        failure, changed = None, {}
        with self._engine() as engine:
            if self._open and not (engine.busy or self._held):  # The engine has been reset.
                self._open.clear()
                self._engine_ids.clear()
                failure = "a step was interrupted, which ended all requests; add them again"
            deltas, self._held = self._held or engine.step(), []
            deltas = [delta for delta in deltas if delta.request_id in self._open]
            if failed := next((delta for delta in deltas if delta.error is not None), None):
                failure = f"request {self._open[failed.request_id].name!r} failed: {failed.error}"
                self._end(engine, failed.request_id)
                self._held = [delta for delta in deltas if delta.request_id in self._open]
                deltas = []
            for delta in deltas:
                changed[delta.request_id] = request = self._open[delta.request_id]
                request.has_begun |= delta.index == 0
                if abort := request.builder.add(delta):
                    engine.submit(abort)
            for engine_id, request in changed.items():
                if request.builder.finished:
                    self._end(engine, engine_id)
        if failure:
            raise GenerationError(failure)
        return [output for request in changed.values() if (output := request.output())]

    def abort_request(self, request_ids: str | Iterable[str]) -> None:
        """End some requests, which give no further output."""
        names = [request_ids] if isinstance(request_ids, str) else list(request_ids)
        with self._engine() as engine:
            for name in names:
                if name in self._engine_ids:
                    self._end(engine, self._engine_ids[name])

    def has_unfinished_requests(self) -> bool:
        return bool(self._open)

    def get_num_unfinished_requests(self) -> int:
        return len(self._open)

    @property
    def model_config(self) -> ModelConfig:
        return self._llm.model_config

    @property
    def vllm_config(self) -> EngineConfig:
        return self._llm.vllm_config

    @property
    def tokenizer(self) -> Any:
        return self._llm.get_tokenizer()

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self.tokenizer

    def reset_prefix_cache(self) -> bool:
        """Forget every cached prefix and return True, or return False if a request is open."""
        return not self._open and self._llm.reset_prefix_cache()

    def close(self) -> None:
        """Close the `LLM`."""
        self._llm.close()

    def _engine(self) -> AbstractContextManager[AnyEngine]:
        return self._llm._exclusive(stepping=True)

    def _end(self, engine: AnyEngine, engine_id: str) -> None:
        request = self._open.pop(engine_id)
        del self._engine_ids[request.name]
        if request.has_begun:
            self._llm._tokens.count(request.builder.whole())
        engine.submit(Abort(engine_id))
        if not self._open:
            engine.drain()  # Leaves it idle for the `LLM`.
