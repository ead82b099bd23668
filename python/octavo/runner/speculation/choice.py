"""Making the proposer that the options ask for."""

import torch

from octavo.core.options import EngineOptions
from octavo.layers.collectives import ParallelState
from octavo.models.draft_heads.build import build_head, draft_repository, naming_the_draft
from octavo.models.transforms.tensor_parallel import check_shards, shard_blocks
from octavo.runner.model_shard import ModelShard
from octavo.runner.speculation.draft_model import DraftModel
from octavo.runner.speculation.head_proposer import HeadProposer
from octavo.runner.speculation.proposer import Proposer


def make_proposer(
    shard: ModelShard, options: EngineOptions, parallel: ParallelState, device: torch.device
) -> Proposer | None:
    """The model that drafts for this shard, if any does. The shard must have no adapters yet."""
    speculation = options.drafting.speculation
    if speculation is None or speculation.kind == "ngram":
        return None
    repository = draft_repository(options.model, speculation)
    if (head := build_head(shard.model, speculation, repository)) is None:
        return DraftModel(shard.model, shard.groups, repository, options, device)
    if head.sharded and parallel.shards > 1:
        with naming_the_draft(repository):
            check_shards(head, parallel.shards)
        shard_blocks(head, parallel)
    return HeadProposer(head, shard.groups, repository, options, shard.dtype, device)
