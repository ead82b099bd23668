"""Carries out plans on one device."""

from collections.abc import Callable
from itertools import accumulate

import torch

from octavo.core.options import EngineOptions
from octavo.core.step import Limits, StepPlan, StepResult
from octavo.models.config import read_config, resolve_dtype
from octavo.models.model import Model
from octavo.models.registry import build_model
from octavo.runner.device import resolve_device, upload
from octavo.runner.graphs import Eager, Forward, Graphs, Recorded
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
        pages = storage.count_pages(_free_after_weights(model, dtype))
        self.limits = limits = Limits(
            vocab_size=model.vocab_size,
            max_length=model.max_length,
            max_sequences=options.batch.max_num_seqs,
            max_step_tokens=options.batch.max_num_batched_tokens or _step_tokens(device),
            pages=pages,
            page_size=options.cache.block_size,
            groups=storage.groups,
        )
        model.load(repository, dtype, device)
        storage.allocate(pages)

        self._slots = Slots(limits, device)
        self._inputs = inputs = Inputs(limits, self._slots, device)
        self._graphs = _graphs(lambda tokens: model(inputs.batch(tokens)), limits, options)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        tokens = sum(plan.counts)
        self._slots.update(plan)
        self._inputs.fill(plan, self._graphs.padded(tokens))
        self._plan, self._hidden = plan, self._graphs.run(tokens)

    @torch.inference_mode()
    def sample(self) -> Callable[[], StepResult]:
        """Score and draw for the plan that `forward` ran last."""
        plan, hidden = self._plan, self._hidden
        prompt_scores = score_prompts(plan, hidden, self.model, self._slots)
        drawn: Callable[[], StepResult] = StepResult
        if plan.sampled:
            ends = list(accumulate(plan.counts))
            last_rows = upload([ends[i] - 1 for i in plan.sampled], self.device)
            drawn = sample(plan, self.model.logits(hidden.index_select(0, last_rows)), self._slots)

        def collect() -> StepResult:
            result = drawn()
            result.prompt_scores = prompt_scores()
            return result

        return collect


def _step_tokens(device: torch.device) -> int:
    # A CPU is at its peak rate well before 512, and a longer step only holds up those who decode.
    return 512 if device.type == "cpu" else 8192


def _graphs(forward: Forward, limits: Limits, options: EngineOptions) -> Graphs:
    if options.device.enforce_eager:
        return Eager(forward)
    return Recorded(forward, limits.max_step_tokens)


def _free_after_weights(model: Model, dtype: torch.dtype) -> int:
    free, needed = free_host_memory(), model.weight_count() * dtype.itemsize
    if needed > free:
        raise LoadError(
            f"the model's weights need {describe_bytes(needed)} as {dtype}, and "
            f"{describe_bytes(free)} is free. Use a smaller model or dtype, or more memory."
        )
    return free - needed
