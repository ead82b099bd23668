"""Where ranks go in a cluster. Nothing here knows Ray, and nodes are known by their ids alone."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple


class Node(NamedTuple):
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
    """Given the node of each reserved place, the place of each rank.

    Whole stages come first, a node at a time. What is left of the nodes follows, largest first.
    """
    by_node = defaultdict(list)
    for place, node in enumerate(nodes):
        by_node[node].append(place)
    whole, rests = [], []
    for places in by_node.values():
        kept = len(places) - len(places) % shards
        whole += places[:kept]
        rests.append(places[kept:])
    return whole + [place for rest in sorted(rests, key=len, reverse=True) for place in rest]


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
