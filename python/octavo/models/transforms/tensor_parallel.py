"""Tensor parallelism, applied to a model from outside.

Each branch of a block states how it is sharded, and one all-reduce a branch sums the ranks'
partial outputs. The embedding and the head are split by vocabulary.
"""

from dataclasses import replace

from octavo.layers.collectives import ParallelState
from octavo.layers.vocab_parallel import ParallelLMHead, VocabParallelEmbedding
from octavo.models.blocks.branch import Branch
from octavo.models.decoder import Decoder
from octavo.models.draft_heads.base import DraftHead
from octavo.weights.repository import LoadError
from octavo.weights.shard_spec import ShardSpec


def check_shards(model: Decoder | DraftHead, shards: int) -> None:
    """Raise if the model cannot be split over `shards` ranks, and name the numbers that work."""
    if reason := _obstacle(model, shards):
        sizes = range(2, model.architecture.heads + 1)
        possible = ["1", *(str(n) for n in sizes if not _obstacle(model, n))]
        raise LoadError(
            f"tensor_parallel_size={shards} cannot work: {reason}. It may be {', '.join(possible)} "
            f"for this model; pipeline_parallel_size has no such limit."
        )


def shard_blocks(model: Decoder | DraftHead, parallel: ParallelState) -> None:
    """Narrow the blocks of a model that is not yet loaded to this rank's part."""
    for branch in _branches(model):
        for each in _with_nested(branch):
            each.keep_shard(parallel, model.quantization)
        branch.register_forward_hook(lambda _, __, out: parallel.all_reduce(out))


def keep_shard(model: Decoder, parallel: ParallelState) -> None:
    """Likewise for all of a model."""
    shard_blocks(model, parallel)
    held = parallel.local_range(model.vocab_size)
    if hasattr(model, "head"):
        model.head.shard = ShardSpec(rows=(held,))
        widths = [
            len(replace(parallel, rank=r).local_range(model.vocab_size))
            for r in range(parallel.shards)
        ]
        model.set_submodule("head", ParallelLMHead(model.head, widths, parallel))
    if hasattr(model, "embedding"):
        model.embedding.shard = ShardSpec(rows=(held,))
        model.set_submodule("embedding", VocabParallelEmbedding(model.embedding, held, parallel))


def _obstacle(model: Decoder | DraftHead, shards: int) -> str | None:
    branches = (each for branch in _branches(model) for each in _with_nested(branch))
    reasons = (each.shard_obstacle(shards, model.quantization) for each in branches)
    return next(filter(None, reasons), None)


def _branches(model: Decoder | DraftHead) -> list[Branch]:
    return [each for block in model.blocks for each in block.children() if isinstance(each, Branch)]


def _with_nested(branch: Branch) -> list[Branch]:
    """The branch, and those whose output is a part of its own, such as a shared expert."""
    return [each for each in branch.modules() if isinstance(each, Branch)]
