"""Making the layers of one block."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any

from octavo.layers.linear import Linear
from octavo.layers.norm import Norm
from octavo.layers.rotary import Rotary, make_rotary
from octavo.models.architecture import Architecture, Names
from octavo.models.config.hf import unsupported


@dataclass(frozen=True)
class BlockBuilder:
    """Makes the layers of block number `layer`, under that block's name in the checkpoint."""

    architecture: Architecture
    names: Names
    layer: int
    window: int = 0
    """The block's sliding window; 0 for full attention."""
    rotary: Rotary | None = None
    """The block's rotary table, which other blocks share."""

    @property
    def prefix(self) -> str:
        return f"{self.names.base}{self.names.block}.{self.layer}."

    def with_architecture(self, **changes: Any) -> "BlockBuilder":
        """A builder for a part whose settings differ from the rest of the model's."""
        return replace(self, architecture=replace(self.architecture, **changes))

    def with_names(self, **changes: Any) -> "BlockBuilder":
        """A builder for a part whose modules have other names than the usual ones."""
        return replace(self, names=replace(self.names, **changes))

    def norm(self, name: str, width: int | None = None) -> Norm:
        a = self.architecture
        return Norm(self.prefix + name, width or a.hidden_size, a.norm)

    def linear(
        self, modules: str | tuple[str, ...], inputs: int, *outputs: int, **options: Any
    ) -> Linear:
        """One layer for several `outputs`, which the checkpoint stores apart or as one module."""
        modules = (modules,) if isinstance(modules, str) else modules
        sizes = outputs if len(modules) == len(outputs) else [sum(outputs)]
        parts = {self.prefix + module: size for module, size in zip(modules, sizes, strict=True)}
        names = self.names
        return Linear(
            inputs, parts, transposed=names.transposed, unbiased=names.unbiased, **options
        )


def by_layer_type(
    layer_types: Sequence[str] | None, makers: Mapping[str, Any]
) -> Callable[[BlockBuilder], Any]:
    """A function that makes each block's branch with the one of `makers` that its type names."""
    kinds = layer_types or ()

    def make(builder: BlockBuilder) -> Any:
        kind = kinds[builder.layer] if builder.layer < len(kinds) else ""
        if kind not in makers:
            raise unsupported("layer_types", kind, f"one of {', '.join(makers)} for each layer")
        return makers[kind](builder)

    return make


def block_builders(a: Architecture, names: Names) -> list[BlockBuilder]:
    """A builder for each block of a model."""
    full = make_rotary(a.rotary, a.max_length) if a.rotary else None
    windowed = make_rotary(a.window_rotary, a.max_length) if a.window_rotary else full
    return [
        # A window that no sequence can outgrow is full attention, and shares its pages.
        BlockBuilder(
            a, names, layer, window if window < a.max_length else 0, windowed if window else full
        )
        for layer, window in enumerate(a.windows or [0] * a.layers)
    ]
