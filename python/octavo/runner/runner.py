"""Carries out plans on one device."""

from collections.abc import Callable
from functools import partial

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo import ops
from octavo.core.options import EngineOptions
from octavo.core.step import Limits, Masks, StepPlan, StepResult
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.models.model import Model
from octavo.models.transforms.lora import apply_lora
from octavo.runner.device import upload, working_on
from octavo.runner.hooks.base import StepHook
from octavo.runner.hooks.encoder import EncoderHook
from octavo.runner.hooks.lora import LoraHook
from octavo.runner.hooks.media import MediaHook
from octavo.runner.hooks.pipeline import PipelineHook
from octavo.runner.hooks.rotary import RotaryHook
from octavo.runner.hooks.token_types import TokenTypeHook
from octavo.runner.memory.gpu import GpuBudget
from octavo.runner.memory.host import describe_bytes, free_host_memory
from octavo.runner.memory.kv_storage import count_pages
from octavo.runner.model_instance import ModelInstance
from octavo.runner.model_shard import ModelShard
from octavo.runner.sampling.logprobs import score_prompts
from octavo.runner.sampling.pooling import pool
from octavo.runner.sampling.sampler import Sampler
from octavo.runner.sequence_table import SequenceTable
from octavo.runner.speculation.draft_model import DraftModel
from octavo.runner.speculation.proposer import Proposer
from octavo.runner.threads import follow_cpu_quota
from octavo.weights.repository import LoadError


class Runner:
    @torch.inference_mode()
    def __init__(
        self, options: EngineOptions, device: torch.device, parallel: ParallelState = SINGLE_RANK
    ) -> None:
        follow_cpu_quota()
        shard, speculation = ModelShard(options, parallel), options.drafting.speculation
        self.device, self.model = device, shard.model
        self._ends_model = parallel.stage == parallel.stages - 1
        adapted = apply_lora(self.model, options.lora) if shard.adapters else []
        self._target = ModelInstance(
            self.model, shard.groups, shard.repository, options, shard.dtype, device
        )
        draft: Proposer | None = None
        if speculation and speculation.model:
            draft = DraftModel(self.model, shard.groups, speculation, options, device)
        self._proposer = draft
        self._instances = [self._target, *([draft.instance] if draft else [])]

        budget = None
        if ops.is_gpu(device):
            budget = GpuBudget(device, options.cache.gpu_memory_utilization)
        free = self._free_after_weights(budget.free_at_start if budget else free_host_memory())
        page_bytes = sum(instance.storage.page_bytes for instance in self._instances)
        pages_in = partial(count_pages, options.cache, page_bytes, len(shard.groups))
        gpu_bytes = parallel.all_reduce_min(budget.total, device) if budget else 0
        self.limits = limits = Limits(
            vocab_size=self.model.vocab_size,
            max_length=self.model.max_length,
            max_sequences=_sequences(options.batch.max_num_seqs, self.model, gpu_bytes),
            max_step_tokens=_step_tokens(options.batch.max_num_batched_tokens, self.model, device),
            pages=1 if budget else pages_in(free),  # Until a rehearsal has shown what is left.
            page_size=options.cache.block_size,
            groups=shard.groups,
            rotary=shard.rotary,
            embedding_size=self.model.embedding_size,
            no_chunking=self.model.no_chunking,
            max_source_length=self.model.max_source_length,
            lora_slots=options.lora.max_loras if shard.adapters else 0,
            stages=parallel.stages,
            cheap_rows=128 if budget else 8,
            draft_cost=draft.instance.weight_bytes / self._target.weight_bytes if draft else 0,
        )
        for instance in self._instances:
            instance.load(parallel.rank)
            instance.storage.allocate(limits.pages)

        self._table = SequenceTable(limits, device)
        self._sampler = Sampler(self._table)
        self._target.connect(limits, self._table, shard.stage)
        self._hooks: list[StepHook] = [*MediaHook.of(self.model, limits, self._table)]
        self._hooks += RotaryHook.of(self.model, limits, self._table)
        self._hooks += TokenTypeHook.of(self.model, limits, self._table)
        if limits.cross_groups:
            self._hooks.append(EncoderHook(self.model, limits, self._table, device))
        if draft:
            draft.connect(limits, self._table)
        if shard.adapters:
            self._hooks.append(LoraHook(adapted, shard.adapters, options.lora, limits, device))
        if shard.stage:
            self._hooks.append(PipelineHook(shard.stage, parallel, limits, shard.dtype, device))
        if budget:
            self._profile_run()
            self.limits = replace(limits, pages=pages_in(*budget.left()))
            for instance in self._instances:
                instance.storage.allocate(self.limits.pages)

    @torch.inference_mode()
    def forward(self, plan: StepPlan) -> None:
        self._table.update(plan)
        self._target.storage.copy_pages(plan.copies)
        if self._proposer:
            self._proposer.propose(plan)
        failed: dict[int, str] = {}
        for hook in self._hooks:
            failed |= hook.before_forward(plan, self._target.padded(plan))
        self._errors = {
            plan.seq_indices.index(seq_index): error for seq_index, error in failed.items()
        }
        self._plan, self._hidden = plan, self._target.run(plan)
        for hook in self._hooks:
            hook.after_forward(self._hidden)

    @torch.inference_mode()
    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        """Score and draw for the plan that `forward` ran last."""
        plan, errors = self._plan, self._errors
        prompts: Callable[[], StepResult] = StepResult
        main: Callable[[], StepResult] = StepResult
        if self._ends_model and self.model.pooling:
            main = pool(plan, self._hidden, self.model.pooler, self._table)
        elif self._ends_model:
            prompts = score_prompts(plan, self._logits, self.model.vocab_size, self._table)
            main = self._sampler.sample(plan, self._logits, masks) if plan.sampled else main
        if self._proposer:
            self._proposer.observe(plan, self._hidden)

        def collect() -> StepResult:
            with working_on(self.device):  # Any thread may call this, and a new one is on GPU 0.
                result, scored = main(), prompts()
            result.prompt_scores = scored.prompt_scores
            result.errors |= scored.errors | errors
            return result

        return collect

    def _logits(self, rows: list[int]) -> Tensor:
        for hook in self._hooks:
            hook.select(rows)
        if len(rows) == len(self._hidden):
            return self.model.logits(self._hidden)
        return self.model.logits(self._hidden.index_select(0, upload(rows, self.device)))

    def _profile_run(self) -> None:
        """Leave torch holding the memory of the largest step, and none from loading."""
        torch.cuda.empty_cache()
        kept = [hook.profile_run() for hook in self._hooks]
        hidden = self._target.profile_run()
        if self._ends_model and not self.model.pooling:
            logits = self.model.logits(hidden[: self.limits.max_sequences])
            logits.new_empty(2, *logits.shape)  # The sampler's copy, and its counts.
        del kept

    def _free_after_weights(self, free: int) -> int:
        needed = sum(instance.weight_bytes for instance in self._instances)
        if needed > free:
            raise LoadError(
                f"the model's weights need {describe_bytes(needed)}, and {describe_bytes(free)} is "
                f"free. Use a smaller model, quantization, more devices, or more memory."
            )
        return free - needed


def _sequences(asked: int | None, model: Model, gpu_bytes: int) -> int:
    # A GPU keeps an int32 for every position that every sequence may reach, and indexes by int32.
    roomy = gpu_bytes >= 70 << 30 and model.max_length <= 1 << 18
    count = asked or (1024 if roomy else 256)
    if gpu_bytes and count * model.max_length >= 1 << 31:
        raise LoadError(
            f"on a GPU, max_num_seqs={count} times max_model_len={model.max_length} must be below "
            f"2^31; lower either"
        )
    return count


def _step_tokens(asked: int | None, model: Model, device: torch.device) -> int:
    least = model.max_length if model.no_chunking else 1
    if asked and asked < least:
        raise LoadError(
            f"this model takes each input in one step, so max_num_batched_tokens={asked} must be "
            f"at least max_model_len={least}; raise the one or lower the other"
        )
    # A CPU is at its peak rate well before 512, and a longer step only holds up those who decode.
    return asked or max(512 if device.type == "cpu" else 8192, least)
