"""The work that several GPU kernels can do, at the sizes at which they are timed."""

from collections.abc import Callable, Iterator
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo import ops
from octavo.ops import prefill
from octavo.ops.gemm.hopper import MOST_SPLIT_TOKENS, split_kind, split_options
from octavo.ops.gemm.split import SplitLinear
from octavo.ops.gemm.w8a8 import W8A8Linear
from octavo.ops.moe import grouped, tiles
from octavo.ops.moe.experts import PackedExperts
from octavo.ops.runtime.choices import Contest

Work = Callable[[Any], object]
_TOP_K = 8  # The choice hardly depends on how the pairs fall to tokens.
_MOST_PAIRS_EACH = 1024  # With so many to an expert, the rate no longer changes.


class Contests:
    """A source of contests, for steps of at most `most_tokens` and sequences of `max_length`."""

    def __init__(
        self, device: torch.device, dtype: torch.dtype, most_tokens: int, max_length: int
    ) -> None:
        self._device, self._dtype, self._most_tokens = device, dtype, most_tokens
        self._max_length = max_length

    def linear(self, packed: ops.PackedLinear) -> Iterator[Contest]:
        if isinstance(packed, SplitLinear):
            yield from (contest for part in packed.parts for contest in self.linear(part))
        if not isinstance(packed, W8A8Linear):
            return

        def prepare(tokens: int) -> Work:
            x = ops.quantize(self._random(tokens, packed.in_features), packed.inputs)
            return lambda parts: replace(packed, parts=parts)(x, "identity")

        weight = packed.weight, packed.inputs.by_block
        for size in _doubling(16, min(self._most_tokens, MOST_SPLIT_TOKENS)):
            options = split_options(size, *weight)
            yield Contest(split_kind(*weight), size, options, partial(prepare, size))

    def experts(self, packed: PackedExperts) -> Iterator[Contest]:
        """Sizes are pairs of a token and an expert."""
        if packed.codes == "fp8" or tiles.from_file(self._device, packed.kind):
            return
        top_k = min(_TOP_K, 1 << packed.count.bit_length() - 1)

        def prepare(tokens: int) -> Work:
            x = self._random(tokens, packed.width)
            routing = ops.topk_softmax(self._random(tokens, packed.count), top_k)
            return lambda tile: ops.fused_moe(x, packed, *routing, tile=tile)

        most = min(self._most_tokens * top_k, packed.count * _MOST_PAIRS_EACH)
        for size in _doubling(top_k, most):
            options = tiles.likely_tiles(size, packed.count, grouped.takes_plain(packed))
            yield Contest(packed.kind, size, options, partial(prepare, size // top_k))

    def attention(
        self, heads: int, kv_heads: int, head_size: int, page_size: int, cached: torch.dtype
    ) -> Iterator[Contest]:
        """Sizes are the tokens of a whole prompt."""
        if not prefill.is_available(self._device, self._dtype, head_size):
            return

        def prepare(tokens: int) -> Work:
            pages = -(-tokens // page_size)
            both = self._random(2, kv_heads, pages, page_size, head_size).to(cached)
            lists = [list(range(pages))], [0, tokens], [tokens]
            batch = [torch.tensor(x, dtype=torch.int32, device=self._device) for x in lists]
            # A slice of a projection, so that steps find these plans made.
            query = self._random(tokens, heads + 2 * kv_heads, head_size)[:, :heads]
            call: tuple[Any, ...] = query, ops.KVCache(*both.transpose(1, 2)), *batch
            chunks = {"cudnn": [prefill.Chunk(0, 0, 0, tokens)], "native": []}
            attend = partial(prefill.attend_or_withdraw, scale=head_size**-0.5)
            return lambda kernel: attend(chunks[kernel], *call)

        kind, granule = prefill.kind(heads, kv_heads, head_size, cached), prefill.GRANULE
        if min(self._most_tokens, self._max_length) > granule // 2:
            for size in _doubling(granule, min(prefill.MOST_GRANULES * granule, self._max_length)):
                yield Contest(kind, size, prefill.options_at(size), partial(prepare, size))

    def _random(self, *shape: int) -> Tensor:
        """Normal values that leave torch's own generator as it is."""
        source = torch.Generator(self._device).manual_seed(0)
        return torch.randn(shape, generator=source, dtype=self._dtype, device=self._device)


def _doubling(first: int, covered: int) -> Iterator[int]:
    yield first
    while first < covered:
        yield (first := 2 * first)
