"""The part of a matrix that one rank holds."""

from collections.abc import Mapping
from dataclasses import dataclass

from torch import Tensor

from octavo import ops
from octavo.ops.quant.weights import columns_of


@dataclass(frozen=True)
class ShardSpec:
    """A rank's part of a matrix: some runs of rows, joined, and a run of columns. None is all."""

    rows: tuple[range, ...] | None = None
    columns: range | None = None

    def shape(self, rows: int, columns: int) -> tuple[int, int]:
        return (
            rows if self.rows is None else sum(map(len, self.rows)),
            columns if self.columns is None else len(self.columns),
        )

    def of(self, weight: ops.Weight) -> ops.Weight:
        return self.columns_of(self.rows_of(weight))

    def rows_of(self, weight: ops.Weight) -> ops.Weight:
        if self.rows is None:
            return weight
        return ops.concatenate([weight[run.start : run.stop] for run in self.rows])

    def columns_of(self, weight: ops.Weight) -> ops.Weight:
        if self.columns is None:
            return weight
        return columns_of(weight, self.columns.start, self.columns.stop)

    def of_vector(self, vector: Tensor) -> Tensor:
        """This rank's entries of a tensor that has one for each row."""
        return ops.dequantize(self.rows_of(vector))

    def of_bias(self, bias: Tensor) -> Tensor:
        """This rank's bias. Ranks that split columns sum their outputs, so only one keeps it."""
        held = self.of_vector(bias)
        return held * 0 if self.columns and self.columns.start else held

    def by_part(self, parts: Mapping[str, int]) -> dict[str, "ShardSpec"]:
        """This shard as a shard of each of the matrices whose rows were joined."""
        shards, first = {}, 0
        for name, count in parts.items():
            runs = (
                range(max(r.start - first, 0), min(r.stop - first, count)) for r in self.rows or ()
            )
            shards[name] = ShardSpec(self.rows and tuple(filter(None, runs)), self.columns)
            first += count
        return shards


WHOLE = ShardSpec()
