"""Where ranks go in a cluster. Nothing here knows Ray, and nodes are known by their ids alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Node(NamedTuple):
    """A machine of the cluster, with all of its GPUs and CPUs."""

    id: str
    host: str
    address: str
    gpus: float
    cpus: float


def plan_bundles(room: Sequence[int], shards: int, stages: int) -> list[int]:
    """How many ranks to reserve together, given how many each node has room for.

    A stage's ranks talk twice a layer, so they go on one node where every stage can.
    """
    whole_stages = sum(ranks // shards for ranks in room)
    return [shards] * stages if whole_stages >= stages else [1] * (shards * stages)


def order_ranks(nodes: Sequence[str], shards: int) -> list[int]:
    """Which reservation each rank takes, given the node of each reservation.

    Whole stages come first, a node at a time. What is left of the nodes follows, largest first.
    """
    by_node = defaultdict(list)
    for index, node in enumerate(nodes):
        by_node[node].append(index)
    whole, rests = [], []
    for indices in by_node.values():
        kept = len(indices) - len(indices) % shards
        whole += indices[:kept]
        rests.append(indices[kept:])
    return whole + [index for rest in sorted(rests, key=len, reverse=True) for index in rest]


def describe_shortage(nodes: Sequence[Node], ranks: int, each: str, free: str) -> str:
    rows = [("node", "host", "GPUs", "CPUs")]
    rows += [(n.id[:12], f"{n.host} ({n.address})", f"{n.gpus:g}", f"{n.cpus:g}") for n in nodes]
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    table = "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return (
        f"the Ray cluster has no room for {ranks} ranks of {each} each; {free} free.\n{table}\n"
        f"Add nodes with `ray start --address`, end other jobs, or use fewer ranks. For an "
        f"autoscaler, raise placement_timeout_seconds."
    )
