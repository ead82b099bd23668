"""Copying a decoder's hidden states out of its forward pass, for a draft head to read."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from octavo import ops
from octavo.layers.norm import Norm
from octavo.models.decoder import Decoder
from octavo.models.multi_stream import MultiStreamDecoder
from octavo.ops.rowwise import new_rows
from octavo.ops.runtime.memory import lazy_zeros


class Taps:
    """Hidden states of each token of a step, side by side in `values`.

    The decoder's own forward pass writes them, so its graphs do too.
    """

    values: Tensor

    def __init__(self, width: int) -> None:
        self.width = width

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        self.values = lazy_zeros((tokens, self.width), dtype, device)

    def _write(self, x: Tensor) -> None:
        ops.copy(self.values[: len(x)], x)


class FinalStates(Taps):
    """The states after the final norm."""

    def __init__(self, decoder: Decoder) -> None:
        super().__init__(decoder.hidden_size)
        decoder.register_forward_hook(lambda _, __, hidden: self._write(hidden))


class FinalStreams(Taps):
    """All the residual streams after the last block, before they are collapsed."""

    def __init__(self, decoder: MultiStreamDecoder) -> None:
        super().__init__(decoder.stream_width)
        decoder.collapse.register_forward_pre_hook(lambda _, inputs: self._write(inputs[0]))


class BlockInputs(Taps):
    """The residual stream as it enters each of some blocks; the mean, if there are several.

    The number after the last block's stands for that block's output.
    """

    def __init__(self, decoder: Decoder, layers: Sequence[int]) -> None:
        a = decoder.architecture
        super().__init__(len(layers) * a.hidden_size)
        self._size = a.hidden_size
        self._streams = decoder.streams if isinstance(decoder, MultiStreamDecoder) else 1
        self._scaling = decoder.norm if a.norm.branch_scale != 1 else None
        for part, layer in enumerate(layers):
            if layer < len(decoder.blocks):
                decoder.blocks[layer].register_forward_pre_hook(partial(self._before, part))
            else:
                decoder.blocks[-1].register_forward_hook(partial(self._after, part))

    def allocate(self, tokens: int, dtype: torch.dtype, device: torch.device) -> None:
        super().allocate(tokens, dtype, device)
        self._rows = torch.arange(tokens, dtype=torch.int32, device=device)

    def _after(self, part: int, block: nn.Module, _: Any, stream: tuple[Any, ...]) -> None:
        self._before(part, block, stream)

    def _before(self, part: int, _: nn.Module, stream: tuple[Any, ...]) -> None:
        residual, branch = stream[:2]
        out = self.values[: len(residual)].narrow(1, part * self._size, self._size)
        if self._streams > 1:
            self._average(out, residual, branch)
        else:
            _add(out, residual, branch, self._scaling)

    def _average(self, out: Tensor, streams: Tensor, pending: Any) -> None:
        ops.copy(whole := new_rows(streams, streams.shape[1]), streams)
        if pending is not None:
            pending.write_to(whole)
        ops.copy(total := new_rows(whole, self._size), whole[:, : self._size])
        for stream in whole.split(self._size, dim=1)[1:]:
            ops.copy(total, stream, accumulate=True)
        ops.embed(out, total, self._rows[: len(out)], scale=1 / self._streams)


def _add(out: Tensor, residual: Tensor, branch: Tensor | None, scaling: Norm | None) -> None:
    """The residual stream with its last branch. `scaling` is a norm that scales what it adds."""
    ops.copy(out, residual)
    if branch is not None and scaling:
        scaling(out, branch)
    elif branch is not None:
        ops.copy(out, branch, accumulate=True)
