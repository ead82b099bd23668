"""Expert parallelism, applied to a model from outside: each rank holds some experts, whole.

Call `keep_experts` before the model is split in any other way, and `connect_experts` after.
"""

import re

from octavo.layers.collectives import ParallelState
from octavo.layers.expert_parallel import Exchange, ParallelExperts, expert_bounds
from octavo.models.blocks.experts import SparseMLP
from octavo.models.decoder import Decoder
from octavo.weights.repository import LoadError


def keep_experts(model: Decoder, parallel: ParallelState) -> None:
    """Narrow a model that is not yet loaded to this rank's experts."""
    layers, ranks = [mlp.experts for mlp in sparse_mlps(model)], parallel.stage_size
    if not layers:
        raise LoadError("this model has no experts; leave enable_expert_parallel out")
    if (fewest := min(layer.count for layer in layers)) < ranks:
        raise LoadError(
            f"enable_expert_parallel cannot divide {fewest} experts among {ranks} ranks; leave it "
            f"out, or keep tensor_parallel_size times data_parallel_size within {fewest}"
        )
    others: dict[str, list[str]] = {}  # The layers' names, by the numbers that they lack.
    for layer in layers:
        layer.held = range(*expert_bounds(layer.count, parallel)[parallel.replica :][:2])
        numbers = "|".join(str(i) for i in range(layer.count) if i not in layer.held)
        others.setdefault(numbers, []).append(re.escape(layer.name.removeprefix(model.base_prefix)))
    # The other ranks' tensors will not be read here.
    unread = "|".join(rf"({'|'.join(names)})\.({numbers})" for numbers, names in others.items())
    model.ignored_tensors = re.compile(
        rf"{model.ignored_tensors.pattern}|^({re.escape(model.base_prefix)})?({unread})\."
    )


def connect_experts(model: Decoder, parallel: ParallelState) -> Exchange:
    """Have each block reach the experts that this rank lacks."""
    exchange = Exchange(parallel)
    for mlp in sparse_mlps(model):
        mlp.set_submodule("experts", ParallelExperts(mlp.experts, mlp.moe.top_k, exchange))
    return exchange


def sparse_mlps(model: Decoder) -> list[SparseMLP]:
    """Those of the blocks. A draft head runs when its replica alone chooses, so it stays whole."""
    return [each for each in model.blocks.modules() if isinstance(each, SparseMLP)]
