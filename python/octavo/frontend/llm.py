"""Offline generation, embedding, classification and scoring."""

import gc
import itertools
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from functools import cached_property
from os import PathLike
from pathlib import Path
from typing import Annotated, Any

import torch
from msgspec import Meta
from tqdm.auto import tqdm

from octavo.core.beam_search import BeamSearchOutput, BeamSearchParams, beam_search_output
from octavo.core.lifecycle import Resume
from octavo.core.lora_request import LoRARequest
from octavo.core.messages import Abort, ResetPrefixCache
from octavo.core.options import EngineOptions
from octavo.core.outputs import (
    ClassificationRequestOutput,
    EmbeddingRequestOutput,
    GenerationError,
    PoolingOutput,
    PoolingRequestOutput,
    RequestOutput,
    ScoringRequestOutput,
)
from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue, checked
from octavo.engine.joint import AnyEngine
from octavo.frontend.base import Frontend
from octavo.frontend.client.launch import start_engine
from octavo.frontend.inputs.chat import Message
from octavo.frontend.inputs.pairs import PairOptions
from octavo.frontend.inputs.pooling import PoolingTask
from octavo.frontend.inputs.requests import CheckedParams, PreparedRequest
from octavo.frontend.llm_engine import LLMEngine
from octavo.frontend.metrics import Metric, Tokens, snapshot
from octavo.frontend.outputs.builder import OutputBuilder
from octavo.frontend.saving import save_sharded_state
from octavo.frontend.training import Tag, Training, Weights

Params = SamplingParams | Sequence[SamplingParams] | None
Loras = LoRARequest | Sequence[LoRARequest | None] | None
Priorities = int | Sequence[int] | None
Progress = bool | Callable[..., Any]
Poolings = PoolingParams | Sequence[PoolingParams] | None

_SHARD_BYTES = 2 << 30


class LLM(Frontend):
    """A model in this process. The keywords are the options of docs/reference/options.md."""

    _engine: AnyEngine | None

    def generate(
        self,
        prompts: Prompt | Sequence[Prompt],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Complete every prompt, batched, and return the outputs in the prompts' order."""
        listed = _listed(prompts)
        each = _one_each(sampling_params, len(listed), "SamplingParams")
        by_id: dict[int, CheckedParams] = {}

        def prepare(
            request_id: str, prompt: Prompt, params: SamplingParams | None
        ) -> PreparedRequest:
            if id(params) not in by_id:
                by_id[id(params)] = self.requests.check_params(params)
            return self.requests.prepare(request_id, prompt, by_id[id(params)])

        return self._run(self._prepare(prepare, listed, each, lora_request, priority), use_tqdm)

    def embed(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: Poolings = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[EmbeddingRequestOutput]:
        """Embed every prompt, batched, and return the outputs in the prompts' order."""
        task, keep = self.embedder, truncate_prompt_tokens
        pooled = self._pool(task, prompts, pooling_params, keep, lora_request, use_tqdm)
        return [task.output(*each) for each in pooled]

    def classify(
        self,
        prompts: Prompt | Sequence[Prompt],
        *,
        pooling_params: Poolings = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[ClassificationRequestOutput]:
        """Classify every prompt, batched, and return the outputs in the prompts' order."""
        task, keep = self.classifier, truncate_prompt_tokens
        pooled = self._pool(task, prompts, pooling_params, keep, lora_request, use_tqdm)
        return [task.output(*each) for each in pooled]

    def encode(
        self,
        prompts: Prompt | Sequence[Prompt],
        pooling_params: Poolings = None,
        *,
        pooling_task: str | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
    ) -> list[PoolingRequestOutput[PoolingOutput]]:
        """The numbers of `embed` or of `classify`, whichever the model does, as tensors."""
        task, keep = self.pooling_task, truncate_prompt_tokens
        task.check_name(pooling_task, "pooling_task")
        pooled = self._pool(task, prompts, pooling_params, keep, lora_request, use_tqdm)
        return [
            PoolingRequestOutput(
                output.request_id,
                PoolingOutput(torch.tensor(task.vector(output, params), dtype=torch.float32)),
                output.prompt_token_ids,
                output.num_cached_tokens,
            )
            for output, params in pooled
        ]

    def score(
        self,
        data_1: str | Sequence[str],
        data_2: str | Sequence[str],
        /,
        *,
        pooling_params: PoolingParams | None = None,
        truncate_prompt_tokens: int | None = None,
        use_tqdm: Progress = True,
        lora_request: LoRARequest | None = None,
        chat_template: str | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        instruction: str | None = None,
        max_tokens_per_query: int = 0,
        max_tokens_per_doc: int = 0,
    ) -> list[ScoringRequestOutput]:
        """Score each document of `data_2` against the one query of `data_1`, or against its own."""
        options = PairOptions(
            max_tokens_per_query=max_tokens_per_query,
            max_tokens_per_doc=max_tokens_per_doc,
            instruction=instruction,
            chat_template=chat_template,
            chat_template_kwargs=chat_template_kwargs,
        )
        (params,) = _pooling_params(pooling_params, truncate_prompt_tokens, 1)
        work = self.scoring(data_1, data_2, params, options)
        prompts, each = list(work.prompts()), [params] * len(work)
        prepared = self._prepare(work.task.prepare, prompts, each, lora_request)
        return work.results(self._run(prepared, use_tqdm))

    def chat(
        self,
        messages: Sequence[Message] | Sequence[Sequence[Message]],
        sampling_params: Params = None,
        *,
        use_tqdm: Progress = True,
        lora_request: Loras = None,
        chat_template: str | None = None,
        add_generation_prompt: bool | None = None,
        continue_final_message: bool = False,
        tools: list[dict[str, Any]] | None = None,
        chat_template_kwargs: dict[str, Any] | None = None,
        priority: Priorities = None,
    ) -> list[RequestOutput]:
        """Answer one conversation, or each of several.

        The model begins a new message, unless it is to `continue_final_message`.
        """
        if not isinstance(messages, list | tuple):
            raise InvalidValue("messages must be a list of messages, or of such lists", "messages")
        several = bool(messages) and isinstance(messages[0], list | tuple)
        conversations: Any = messages if several else [messages]
        prompts = [
            self.requests.chat.prompt(
                each,
                chat_template=chat_template,
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                tools=tools,
                chat_template_kwargs=chat_template_kwargs,
            )
            for each in conversations
        ]
        return self.generate(
            prompts,
            sampling_params,
            use_tqdm=use_tqdm,
            lora_request=lora_request,
            priority=priority,
        )

    def beam_search(
        self,
        prompts: Prompt | Sequence[Prompt],
        params: BeamSearchParams,
        lora_request: Loras = None,
        use_tqdm: Progress = False,
    ) -> list[BeamSearchOutput]:
        """The `beam_width` best continuations of each prompt."""
        if not isinstance(params, BeamSearchParams):
            raise InvalidValue(f"expected BeamSearchParams, not {type(params).__name__}")
        sampling = params.sampling()
        outputs = self.generate(prompts, sampling, use_tqdm=use_tqdm, lora_request=lora_request)
        return [beam_search_output(output, self.requests.text_of) for output in outputs]

    def save_sharded_state(self, path: str | PathLike[str], max_size: int | None = None) -> None:
        """Write a folder for `load_format="sharded_state"`, in files of about `max_size` bytes."""
        size = checked("max_size", max_size or _SHARD_BYTES, Annotated[int, Meta(ge=1)])
        with self._exclusive() as engine:
            save_sharded_state(
                engine.executor, self._options, Path(path).expanduser().resolve(), size
            )

    def reset_prefix_cache(
        self, reset_running_requests: bool = False, reset_connector: bool = False
    ) -> bool:
        """Forget every cached prefix, as `AsyncLLM.reset_prefix_cache` does.

        This waits for other threads' calls to end. No request then runs, so the result is True.
        """
        checked("reset_connector", reset_connector, bool)
        preempt = checked("reset_running_requests", reset_running_requests, bool)
        with self._exclusive() as engine:
            return engine.control(ResetPrefixCache(preempt))

    def load_weights(self, weights: Weights) -> None:
        """Replace weights with `(name, tensor)` pairs, named as in the checkpoint.

        They may come all at once or over several calls, and are in use from the next request on.
        """
        loads = self._training.loads(weights)
        with self._exclusive() as engine:
            for load in loads:
                engine.control(load)

    def sleep(self, level: int = 1) -> None:
        """Free the cache. Level 1 also moves the weights to the host, and level 2 discards them."""
        operation = self._training.sleep(level)
        with self._exclusive() as engine:
            self._training.note_sleep(operation)
            if operation:
                engine.control(operation)

    def wake_up(self, tags: Sequence[Tag] | None = None) -> None:
        """Take back the memory of "weights", of "kv_cache", or by default of both."""
        with self._exclusive() as engine:
            operation, left = self._training.wake_up(tags)
            engine.control(operation)
            self._training.asleep = left

    def is_sleeping(self) -> bool:
        return bool(self._training.asleep)

    @cached_property
    def llm_engine(self) -> LLMEngine:
        """The engine, to be stepped by hand."""
        return LLMEngine(self)

    def get_metrics(self) -> list[Metric]:
        """The gauges and counters of the server's `/metrics`. Tokens count once a request ends."""
        with self._exclusive(stepping=True) as engine:
            return snapshot(self._options.model.model, engine.stats(), self._tokens)

    def get_tokenizer(self) -> Any:
        """The model's transformers tokenizer."""
        return self.requests.tokenizer.original()

    def close(self) -> None:
        with self._lock:
            engine, self._engine = self._engine, None
        if engine:
            engine.close()
            gc.collect()

    def _start_engine(self, options: EngineOptions) -> Limits:
        if options.parallel.engines > 1:
            raise InvalidValue(
                "data_parallel_size needs `octavo serve`, AsyncLLM or enable_expert_parallel; "
                "without those, leave it out",
                "data_parallel_size",
            )
        self._training = Training(options, by_reference=not options.parallel.has_workers)
        self._lock = threading.Lock()
        self._interrupted = False
        self._tokens = Tokens()
        self._ids = map(str, itertools.count())
        engine = start_engine(options, self._grammars)
        self._engine = engine
        return engine.limits

    def _pool(
        self,
        task: PoolingTask,
        prompts: Prompt | Sequence[Prompt],
        params: Poolings,
        keep: int | None,
        loras: Loras,
        use_tqdm: Progress,
    ) -> Iterator[tuple[RequestOutput, PoolingParams]]:
        listed = _listed(prompts)
        each = _pooling_params(params, keep, len(listed))
        outputs = self._run(self._prepare(task.prepare, listed, each, loras), use_tqdm)
        return zip(outputs, each, strict=True)

    def _prepare(
        self,
        prepare: Callable[..., PreparedRequest],
        prompts: Sequence[Prompt],
        each: Sequence[Any],
        loras: Loras,
        priority: Priorities = None,
    ) -> list[PreparedRequest]:
        prepared = []
        adapters = self.adapters.reloaded_once(_one_each(loras, len(prompts), "LoRARequests"))
        priorities = _one_each(priority, len(prompts), "priorities")
        for i, (prompt, params, adapter) in enumerate(zip(prompts, each, adapters, strict=True)):
            try:
                request = self.adapters.attach(prepare(next(self._ids), prompt, params), adapter)
                prepared.append(self.requests.prioritise(request, priorities[i]))
            except InvalidValue as error:
                where = f"prompts[{i}]: " if len(prompts) > 1 else ""
                raise InvalidValue(f"{where}{error}", error.field) from None
        return prepared

    def _run(self, prepared: list[PreparedRequest], use_tqdm: Progress) -> list[RequestOutput]:
        builders = {each.request.id: OutputBuilder(each) for each in prepared}
        failures: dict[str, GenerationError] = {}
        bar = use_tqdm if callable(use_tqdm) else tqdm
        with (
            self._exclusive() as engine,
            bar(total=len(prepared), desc="Processed prompts", disable=not use_tqdm) as progress,
        ):
            self._resume(engine)
            for each in prepared:
                engine.submit(each.request)
            while engine.busy:
                for delta in engine.step():
                    builder = builders[delta.request_id]
                    try:
                        abort = builder.add(delta)
                    except GenerationError as error:
                        failures[delta.request_id], abort = error, Abort(delta.request_id)
                    if abort:
                        engine.submit(abort)
                    if builder.finished:
                        progress.update()
            outputs = [builder.whole() for builder in builders.values()]
            for output in outputs:
                self._tokens.count(output)
        for i, request_id in enumerate(builders):
            if request_id in failures:
                raise GenerationError(f"prompts[{i}]: {failures[request_id]}", outputs)
        return outputs

    def _resume(self, engine: AnyEngine) -> None:
        """Put any new weights to use, before an idle engine's first request."""
        if self.is_sleeping():
            raise InvalidValue("the engine is asleep; first call wake_up()")
        engine.drain()
        engine.control(Resume())

    @contextmanager
    def _exclusive(self, stepping: bool = False) -> Iterator[AnyEngine]:
        """The engine, for one call, cleared of whatever an exception or Ctrl-C left in it."""
        with self._lock:
            if self._engine is None:
                raise RuntimeError("this LLM is closed; make a new one")
            if self._interrupted:
                self._engine.reset()
            if self._engine.busy and not stepping:
                raise RuntimeError("llm_engine has open requests; finish or abort them first")
            self._interrupted = True
            yield self._engine
            self._interrupted = False


def _listed(prompts: Prompt | Sequence[Prompt]) -> list[Prompt]:
    return [prompts] if isinstance(prompts, str | Mapping) else list(prompts)


def _pooling_params(given: Any, keep: int | None, count: int) -> Sequence[PoolingParams]:
    each = _one_each(given or PoolingParams(), count, "PoolingParams")
    return each if keep is None else [replace(p, truncate_prompt_tokens=keep) for p in each]


def _one_each(params: Any, count: int, kind: str) -> Sequence[Any]:
    several = isinstance(params, Sequence) and not isinstance(params, str)
    each = params if several else [params] * count
    if len(each) != count:
        raise InvalidValue(
            f"{count} prompts came with {len(each)} {kind}; give one for all, or one for each"
        )
    return each
