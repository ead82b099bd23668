"""The interface of a linear layer whose weights are packed for one device's kernels."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import NamedTuple

from torch import Tensor

from octavo.ops.quant.inputs import InputFormat, QuantizedRows, Rows, quantize
from octavo.ops.rowwise import Activation, copy


class GpuKernel(NamedTuple):
    """A GPU kernel for linear layers, named so that the start-up check can find its trials."""

    name: str
    """The function of `_C`."""
    variant: str
    """The type of weight that it multiplies."""


@dataclass(frozen=True)
class PackedLinear(ABC):
    """A weight matrix and its bias, as `pack_linear` returns them. Each kernel has a subclass.

    A `gated` layer has two rows of weights for each output: a gate's, and an up projection's.
    """

    in_features: int
    out_features: int
    gated: bool

    @abstractmethod
    def __call__(self, x: Rows, activation: Activation) -> Tensor:
        """The layer's outputs. See `linear`, which checks the shape of `x`."""

    def write(self, out: Tensor, x: Tensor) -> None:
        """Write the layer's outputs, with no activation, to some columns of a wider matrix."""
        copy(out, self(x, "identity"))

    @abstractmethod
    def tensors(self) -> list[Tensor]:
        """Every tensor whose contents come from the weight or the bias. The matrix is first."""

    @property
    def input_format(self) -> InputFormat | None:
        """The 8-bit format that the layer multiplies in, if its inputs may be passed that way."""
        return None

    @property
    def gpu_kernel(self) -> GpuKernel | None:
        """Which of Octavo's GPU kernels multiplies, if any."""
        return None

    def rounding_inputs(self) -> "PackedLinear":
        """The same layer, free to round its inputs. A CPU may then be twice as fast, or more.

        They become bfloat16 if the weights are of that type, and integers if those are blocks.
        """
        return self

    def quantized_outputs(
        self, x: Rows, activation: Activation, into: InputFormat
    ) -> QuantizedRows:
        """The layer's outputs, in the next layer's `input_format`."""
        return quantize(self(x, activation), into)

    def embed(self, out: Tensor, ids: Tensor, scale: float, accumulate: bool) -> None:
        """Read rows of the matrix, as `ops.embed` does. Most layouts cannot, and raise."""
        raise ValueError(
            "a table cannot be gated, be of several types or have its columns reordered, and on a "
            "GPU it must be dense or of blocks; pass its dense matrix"
        )


def floats(x: Rows) -> Tensor:
    """The inputs of a layer that has no `input_format`, which must not be quantised."""
    if not isinstance(x, Tensor):
        raise ValueError("this layer does not take quantised inputs")
    return x


def present(*tensors: Tensor | None) -> list[Tensor]:
    return [tensor for tensor in tensors if tensor is not None]
