"""How a mixer's heads are split over ranks."""

from dataclasses import dataclass
from itertools import accumulate

from octavo.layers.collectives import ParallelState
from octavo.weights.repository import LoadError


@dataclass(frozen=True)
class HeadSplit:
    """The sharding of `heads` heads of `head_size`, whose consecutive runs each share a group.

    A group is what attention calls a KV head. The two names are for errors.
    """

    heads: int
    groups: int
    head_size: int
    heads_name: str
    groups_name: str

    def __post_init__(self) -> None:
        if min(self.heads, self.groups, self.head_size) < 1 or self.heads % self.groups:
            raise LoadError(
                f"{self.heads} {self.heads_name} of size {self.head_size} cannot share "
                f"{self.groups} {self.groups_name}; mend config.json"
            )

    def obstacle(self, shards: int, group_size: int) -> str | None:
        """`group_size` is how many columns of the mixer's output projection share a scale."""
        width = self.heads * self.head_size // shards
        if self.heads % shards:
            return f"it does not divide the {self.heads} {self.heads_name}"
        if self.groups % shards and shards % self.groups:
            groups = f"{self.groups} {self.groups_name}"
            return f"it neither divides the {groups} nor is a multiple of them"
        if width % group_size and group_size % width:
            outputs = f"{width} outputs of {self.heads_name}"
            return f"a rank's {outputs} would split quantised groups of {group_size}"
        return None

    def held(self, parallel: ParallelState) -> tuple[range, range]:
        """This rank's heads and groups. With more ranks than groups, neighbours hold the same."""
        heads, per_group = parallel.local_range(self.heads), self.heads // self.groups
        return heads, range(heads.start // per_group, -(-heads.stop // per_group))


def span(units: range, size: int, first: int = 0) -> range:
    """The rows of some units, such as heads, that have `size` rows each and begin at `first`."""
    return range(first + units.start * size, first + units.stop * size)


def fused_rows(*parts: tuple[range, int, int]) -> tuple[range, ...]:
    """A rank's rows of joined parts. A part is the units held, how many exist, and their size."""
    held, counts, sizes = zip(*parts, strict=True)
    firsts = accumulate((n * size for n, size in zip(counts, sizes, strict=True)), initial=0)
    return tuple(map(span, held, sizes, firsts))
