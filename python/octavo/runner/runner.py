"""Carries out plans on one device."""

from collections.abc import Callable
from itertools import accumulate
from operator import add

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo import ops
from octavo.core.options import EngineOptions
from octavo.core.step import Limits, Masks, StepPlan, StepResult
from octavo.layers.base import Extent
from octavo.models.config import read_config, resolve_dtype
from octavo.models.model import Model
from octavo.models.registry import build_model
from octavo.runner.device import resolve_device, upload
from octavo.runner.embeddings import pool
from octavo.runner.gpu_memory import GpuBudget
from octavo.runner.graphs import Captured, CudaCapture, Eager, Forward, Graphs, Recorded
from octavo.runner.inputs import Inputs
from octavo.runner.kv_storage import KVStorage
from octavo.runner.memory import describe_bytes, free_host_memory
from octavo.runner.sampler import sample
from octavo.runner.scoring import score_prompts
from octavo.runner.slots import Slots
from octavo.weights.repository import LoadError, Repository


class Runner:
    @torch.inference_mode()
    def __init__(self, options: EngineOptions) -> None:
        self.device = device = resolve_device(options.device.device)
        repository = Repository(options.model)
        config = read_config(repository)
        dtype = resolve_dtype(config, options.model.dtype)
        self.model = model = build_model(config, options.model)
        storage = KVStorage(model, options.cache, dtype, device)
        backend = storage.choose_backend(options.device.attention_backend)
        budget = None
        if ops.is_gpu(device):
            budget = GpuBudget(device, options.cache.gpu_memory_utilization)
            _free_after_weights(model, dtype, device, budget.free_at_start)
            pages = 1  # Until a rehearsal has shown what is left.
        else:
            pages = storage.count_pages(
                _free_after_weights(model, dtype, device, free_host_memory())
            )
        self.limits = limits = Limits(
            vocab_size=model.vocab_size,
            max_length=model.max_length,
            max_sequences=options.batch.max_num_seqs,
            max_step_tokens=_step_tokens(options.batch.max_num_batched_tokens, model, device),
            pages=pages,
            page_size=options.cache.block_size,
            groups=storage.groups,
            embedding_size=model.embedding_size,
            indivisible=model.indivisible,
        )
        model.load(repository, dtype, device)
        storage.allocate(pages)

        self._slots = Slots(limits, device)
        self._inputs = inputs = Inputs(limits, self._slots, device)
        largest = Extent(limits.max_step_tokens, limits.max_step_tokens, limits.max_length)
        if budget:
            self._rehearse(largest)
            self.limits = replace(limits, pages=storage.count_pages(*budget.left()))
            storage.allocate(self.limits.pages)

        def forward(extent: Extent) -> Tensor:
            return model(inputs.batch(extent))

        eager = options.device.enforce_eager or not (backend.replayable and model.recordable)
        self._graphs = Eager(forward) if eager else _graphs(forward, largest, options, device)

    def _rehearse(self, largest: Extent) -> None:
        """Leave torch holding the memory of the largest step, and none from loading."""
        torch.cuda.empty_cache()
        hidden = self.model(self._inputs.batch(largest))
        if self.model.pooling:
            return
        logits = self.model.logits(hidden[: self.limits.max_sequences])
        logits.new_empty(2, *logits.shape)  # The sampler's copy, and its counts.

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        step = Extent(sum(plan.counts), max(plan.counts), max(map(add, plan.starts, plan.counts)))
        self._slots.update(plan)
        self._inputs.fill(plan, self._graphs.padded(step))
        self._plan, self._hidden = plan, self._graphs.run(step)

    @torch.inference_mode()
    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        """Score and draw for the plan that `forward` ran last."""
        plan, hidden = self._plan, self._hidden
        if self.model.pooling:
            return pool(plan, hidden, self.model.pooling, self._slots)
        prompt_scores = score_prompts(plan, hidden, self.model, self._slots)
        drawn: Callable[[], StepResult] = StepResult
        if plan.sampled:
            ends = list(accumulate(plan.counts))
            last_rows = upload([ends[i] - 1 for i in plan.sampled], self.device)
            logits = self.model.logits(hidden.index_select(0, last_rows))
            drawn = sample(plan, logits, self._slots, masks)

        def collect() -> StepResult:
            result = drawn()
            result.prompt_scores = prompt_scores()
            return result

        return collect


def _step_tokens(asked: int | None, model: Model, device: torch.device) -> int:
    least = model.max_length if model.indivisible else 1
    if asked and asked < least:
        raise LoadError(
            f"this model takes each input in one step, so max_num_batched_tokens={asked} must be "
            f"at least max_model_len={least}; raise the one or lower the other"
        )
    # A CPU is at its peak rate well before 512, and a longer step only holds up those who decode.
    return asked or max(512 if device.type == "cpu" else 8192, least)


def _graphs(
    forward: Forward, largest: Extent, options: EngineOptions, device: torch.device
) -> Graphs:
    if not ops.is_gpu(device):
        return Recorded(forward, largest)
    length = options.device.max_seq_len_to_capture or largest.length
    return Captured(forward, largest._replace(length=length), CudaCapture(device))


def _free_after_weights(model: Model, dtype: torch.dtype, device: torch.device, free: int) -> int:
    needed = model.weight_bytes(dtype, device)
    if needed > free:
        raise LoadError(
            f"the model's weights need {describe_bytes(needed)}, and "
            f"{describe_bytes(free)} is free. Use a smaller model, quantization, or more memory."
        )
    return free - needed
