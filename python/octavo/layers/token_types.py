"""Learned positions with BERT's token types, which tell the two sentences of a pair apart."""

from torch import Tensor

from octavo import ops
from octavo.layers.embedding import Positions
from octavo.weights.loader import Loader


class TypedPositions(Positions):
    """A table of the sum of each position's and each type's embedding: one look-up adds both."""

    rows: Tensor
    """Each token's row of the table, `type * length + position`. The runner fills it each step."""

    def __init__(
        self, name: str, types_name: str, length: int, types: int, width: int, offset: int
    ) -> None:
        super().__init__(name, length, width, offset)
        self.length = length
        self.types = types
        self._types_name = types_name

    @property
    def names(self) -> list[str]:
        return [self.name, self._types_name]

    def load(self, loader: Loader) -> None:
        super().load(loader)
        types = loader.matrix(f"{self._types_name}.weight", self.types, self.shape[1])
        self.table = (self.table.float() + types[:, None]).flatten(0, 1)

    def add_to(self, x: Tensor, positions: Tensor) -> None:
        ops.embed(x, self.table, self.rows[: len(positions)], accumulate=True)
