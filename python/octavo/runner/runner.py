"""The runner, which carries out plans on one device."""

import dataclasses
import weakref
from collections.abc import Callable
from functools import partial, wraps
from typing import Concatenate, ParamSpec, TypeVar

import torch
from msgspec.structs import replace
from torch import Tensor

from octavo import ops
from octavo.core.options import EngineOptions
from octavo.core.step import Limits, Masks, StepPlan, StepResult
from octavo.core.transfers import OnOutcome, Transfer
from octavo.layers.collectives import SINGLE_RANK, ParallelState
from octavo.models.transforms.lora import apply_lora
from octavo.ops.runtime.invariance import batch_invariant
from octavo.runner.description import describe
from octavo.runner.device import upload, working_on
from octavo.runner.hooks.base import StepHook
from octavo.runner.hooks.encoder import EncoderHook
from octavo.runner.hooks.experts import ExpertHook
from octavo.runner.hooks.lora import LoraHook
from octavo.runner.hooks.media import MediaHook
from octavo.runner.hooks.pipeline import PipelineHook
from octavo.runner.hooks.rotary import RotaryHook
from octavo.runner.hooks.token_types import TokenTypeHook
from octavo.runner.kernel_tuning import KernelTuner
from octavo.runner.limits import max_sequences, max_step_tokens
from octavo.runner.memory.budget import CacheCosts, size_cache
from octavo.runner.memory.fit import too_large
from octavo.runner.memory.gpu import GpuBudget
from octavo.runner.memory.host import free_host_memory
from octavo.runner.model_instance import ModelInstance
from octavo.runner.model_shard import ModelShard
from octavo.runner.offload.setup import Offload
from octavo.runner.sampling.logprobs import prompt_logprobs
from octavo.runner.sampling.pooling import pool
from octavo.runner.sampling.sampler import Sampler
from octavo.runner.sequence_table import SequenceTable
from octavo.runner.speculation.choice import make_proposer
from octavo.runner.tail import Tail, has_tail
from octavo.runner.threads import follow_cpu_quota, spread_over_nodes
from octavo.runner.updates.changes import Changes

P = ParamSpec("P")
R = TypeVar("R")


def _in_modes(method: Callable[Concatenate["Runner", P], R]) -> Callable[..., R]:
    """Run a method with no autograd, and as batch-invariant as the options ask. Both belong to the
    thread, which other engines may share.
    """

    @wraps(method)
    def call(runner: "Runner", *args: P.args, **kwargs: P.kwargs) -> R:
        with torch.inference_mode(), batch_invariant(runner._options.device.batch_invariant):
            return method(runner, *args, **kwargs)

    return call


class Runner:
    """One rank's part of a model on its device. Each step is a `forward` and then a `sample`.

    It starts with `load_weights`, which ends in `build_hooks` and `allocate_cache`. Each can be
    called again whenever no sequence is running.
    """

    @torch.inference_mode()
    def __init__(
        self, options: EngineOptions, device: torch.device, parallel: ParallelState = SINGLE_RANK
    ) -> None:
        follow_cpu_quota()
        spread_over_nodes()
        self._shard = shard = ModelShard(options, parallel)
        cache = dataclasses.replace(options.cache, block_size=shard.page_size)
        options = dataclasses.replace(options, cache=cache)
        self._options, self.device, self._parallel = options, device, parallel
        self.model = shard.model
        self._is_last_stage = parallel.stage == parallel.stages - 1
        self._proposer = proposer = make_proposer(shard, options, parallel, device)
        self._adapted = apply_lora(self.model, options.lora) if shard.adapters else []
        self._target = ModelInstance(
            self.model, shard.groups, shard.repository, options, shard.dtype, device
        )
        self._instances = [self._target, proposer.instance] if proposer else [self._target]
        self.offload: Offload | None = None
        if Offload.is_wanted(options, device):
            paged = self._instances if proposer and proposer.shares_pages else [self._target]
            self.offload = Offload(paged, options, device, parallel.rank_in_replica)

        self._gpu_budget: GpuBudget | None = None  # Only until the cache has its size.
        if ops.is_gpu(device):
            self._gpu_budget = GpuBudget(device, options.cache.gpu_memory_utilization)
        self.limits = self._choose_limits()
        self._table = SequenceTable(self.limits, device)
        self._sampler = Sampler(self._table)
        self.load_weights()
        self.change = Changes(weakref.proxy(self), self._instances, parallel.rank).apply

    @_in_modes
    def load_weights(self) -> None:
        """Read the weights, and make hooks and an empty cache for them. Clear the prefix cache."""
        if self.offload:
            self.offload.tiers.detach()
        for instance in reversed(self._instances):  # A drafter is the quicker to fail.
            instance.load(self._parallel.rank)
        if self._gpu_budget:  # Only the first load leaves room for it.
            self._tune_kernels()
        if self.offload:
            self.offload.identify_weights()
        # The old graphs point at the old weights, and the old hooks keep adapters and images.
        self.build_hooks()
        self.allocate_cache()

    @_in_modes
    def build_hooks(self) -> None:
        """Allocate the buffers that a step reads, and make the hooks that fill them."""
        model, shard, limits, table = self.model, self._shard, self.limits, self._table
        self._target.connect(limits, table, shard.stage)
        # A proposer may read every token's hidden state, and other replicas expect a single pass.
        skips = self._is_last_stage and has_tail(model) and not self._proposer
        skips = skips and limits.replicas == 1
        self._tail = Tail(self._target, shard.stage, limits, table) if skips else None
        hooks: list[StepHook] = [
            *MediaHook.of(model, limits, table),
            *RotaryHook.of(model, limits, table),
            *TokenTypeHook.of(model, limits, table),
        ]
        if limits.cross_groups:
            hooks.append(EncoderHook(model, limits, table, self.device))
        if shard.adapters:
            lora = self._options.lora
            hooks.append(LoraHook(self._adapted, shard.adapters, lora, limits, self.device))
        if stage := shard.stage:
            hooks.append(PipelineHook(stage, self._parallel, limits, shard.dtype, self.device))
        if self._proposer:
            self._proposer.connect(limits, table, hooks)
        if shard.exchange and limits.replicas > 1:
            self._experts = ExpertHook(shard.exchange, self._target, limits, table)
            hooks.append(self._experts)
        self._hooks = hooks

    @_in_modes
    def allocate_cache(self) -> None:
        """Allocate an empty KV cache, always of the same size. Clear the prefix cache too."""
        self.free_cache()
        if self._gpu_budget:
            self._profile_run()
            self.limits = self._with_cache(self.limits, *self._gpu_budget.left())
            self._gpu_budget = None
        setup = describe(self._instances, self.limits, self._shard.dtype)
        limits = self.limits = replace(self.limits, setup=setup)
        self._target.allocate_cache(limits.pages, limits.state_slots)
        if proposer := self._proposer:
            slots = limits.max_sequences * proposer.slots_per_sequence
            proposer.instance.allocate_cache(limits.pages, slots)
        if self.offload:
            self.limits = replace(limits, offloading=self.offload.attach(limits))

    def free_cache(self) -> None:
        """Keep only one page of the cache, which is enough to profile with, and no graph."""
        if self.offload:
            self.offload.tiers.detach()
        for instance in self._instances:
            instance.allocate_cache(1, 1)

    @_in_modes
    def note_new_weights(self, identity: str) -> None:
        """Drop all that the hooks and the cache's lower tiers have of the old weights."""
        for hook in self._hooks:
            hook.forget()
        if self.offload:
            self.offload.weights_identity = identity
            self.limits = replace(self.limits, offloading=self.offload.attach(self.limits))

    def transfer(self, transfers: list[Transfer], on_outcome: OnOutcome) -> None:
        """Move pages and snapshots between the cache and its lower tiers."""
        assert self.offload
        self.offload.tiers.execute(transfers, on_outcome)

    @_in_modes
    def forward(self, plan: StepPlan) -> None:
        """Start the model on a plan. One with no token needs no `sample`."""
        if not plan.counts:
            self._experts.run_idle(plan)
            return
        self._table.update(plan)
        self._target.storage.copy_pages(plan.copies)
        if self._proposer:
            self._proposer.propose(plan)
        failed: dict[int, str] = {}
        for hook in self._hooks:
            failed |= hook.before_forward(plan, self._target.padded(plan))
        self._errors = {plan.seq_indices.index(index): error for index, error in failed.items()}
        hidden = self._tail.run(plan, self._hooks) if self._tail else self._target.run(plan)
        self._plan, self._hidden = plan, hidden
        for hook in self._hooks:
            hook.after_forward(self._hidden)

    @_in_modes
    def sample(self, masks: Masks) -> Callable[[], StepResult]:
        """Start sampling for the plan that `forward` ran last. Calling the result waits for it."""
        plan, errors = self._plan, self._errors
        prompts: Callable[[], StepResult] = StepResult
        main: Callable[[], StepResult] = StepResult
        if self._is_last_stage and self.model.pooling:
            main = pool(plan, self._hidden, self.model.pooler, self._table)
        elif self._is_last_stage:
            prompts = prompt_logprobs(plan, self._logits, self.model.vocab_size, self._table)
            main = self._sampler.sample(plan, self._logits, masks) if plan.sampled else main
        if self._proposer:
            self._proposer.observe(plan, self._hidden)

        def collect() -> StepResult:
            with working_on(self.device):  # Any thread may call this, and a new one is on GPU 0.
                result, of_prompts = main(), prompts()
            result.prompt_logprobs = of_prompts.prompt_logprobs
            result.errors |= of_prompts.errors | errors
            return result

        return collect

    def _logits(self, rows: list[int]) -> Tensor:
        for hook in self._hooks:
            hook.before_logits(rows)
        if len(rows) == len(self._hidden):
            return self.model.logits(self._hidden)
        return self.model.logits(self._hidden.index_select(0, upload(rows, self.device)))

    def _choose_limits(self) -> Limits:
        options, model, shard, gpu = self._options, self.model, self._shard, self._gpu_budget
        free = self._free_after_weights(gpu.free_at_start if gpu else free_host_memory())
        gpu_bytes = self._parallel.all_reduce_min(gpu.total, self.device) if gpu else 0
        limits = Limits(
            vocab_size=model.vocab_size,
            max_length=model.max_length,
            max_sequences=max_sequences(options.batch.max_num_seqs, model, gpu_bytes),
            max_step_tokens=max_step_tokens(
                options.batch.max_num_batched_tokens, model, self.device, self._parallel.stages
            ),
            pages=0,
            page_size=shard.page_size,
            groups=shard.groups,
            rotary=shard.rotary,
            embedding_size=model.embedding_size,
            no_chunking=model.no_chunking,
            longest_span=model.longest_span,
            max_source_length=model.max_source_length,
            lora_slots=options.lora.max_loras if shard.adapters else 0,
            stages=self._parallel.stages,
            replicas=self._parallel.replicas,
            batch_invariant=not gpu or options.device.batch_invariant,
            cheap_rows=128 if gpu else 8,
        )
        if self._proposer:
            limits = self._proposer.described(limits, self._target.weight_bytes)
        # On a GPU, a profile run must first show what is left.
        return limits if gpu else self._with_cache(limits, free)

    def _with_cache(self, limits: Limits, free: int, gpu_budget: int | None = None) -> Limits:
        draft = self._proposer
        costs = CacheCosts(
            page=sum(instance.storage.page_bytes for instance in self._instances),
            slot=self._target.states.slot_bytes,
            sequence=draft.slots_per_sequence * draft.instance.states.slot_bytes if draft else 0,
            recurrent=self._shard.recurrent,
        )
        return size_cache(limits, self._options, costs, free, gpu_budget)

    def _tune_kernels(self) -> None:
        least = partial(self._parallel.all_reduce_min, device=self.device)
        tuner = KernelTuner(self.device, self._shard.dtype, self.limits, least)
        layers = (layer for instance in self._instances for layer in instance.model.layers())
        tuner(layers, self._target.storage.dtype)

    def _profile_run(self) -> None:
        """Leave torch holding the memory of the largest step, and none from loading."""
        torch.cuda.empty_cache()
        kept = [hook.profile_run() for hook in self._hooks]
        kept.append(self.offload.profile_run(self.limits) if self.offload else None)
        hidden, *_ = (instance.profile_run() for instance in self._instances)
        if self._is_last_stage and not self.model.pooling:
            logits = self.model.logits(hidden[: self.limits.max_sequences])
            logits.new_empty(2, *logits.shape)  # The sampler's copy, and its counts.
        del kept

    def _free_after_weights(self, free: int) -> int:
        """This rank's part of what the weights leave. Local ranks on a CPU share one memory."""
        own, needed = self._target.weight_bytes, sum(each.weight_bytes for each in self._instances)
        options, gpu = self._options, ops.is_gpu(self.device)
        shared = not gpu and options.parallel.distributed_executor_backend != "ray"
        ranks = self._parallel.stage_size if shared else 1  # Other stages' sizes are not known.
        if needed * ranks > free:
            sizes = self._shard.other_sizes(own, self.device, shared)
            cures = {name: (size + needed - own) * ranks for name, size in sizes.items()}
            cures["speculative_config=None"] = own * ranks
            raise too_large(options.model.model, needed * ranks, free, gpu, cures)
        return (free - needed * ranks) // (self._parallel.world_size if shared else 1)
