"""The attention backends, and the choice among them."""

import warnings
from collections.abc import Iterable
from importlib import import_module
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad, scaled_dot_product_attention

from octavo import ops
from octavo.core.validation import InvalidValue
from octavo.layers.base import Batch
from octavo.ops import prefill, reference
from octavo.ops.attention import HEAD_SIZES, split_tickets

_NO_ROWS = "it has neither latent nor sparse attention; leave attention_backend out"


class Needs(NamedTuple):
    """The properties of a layer that decide whether a backend can serve it."""

    head_size: int
    dtype: torch.dtype
    """The dtype of the KV cache."""
    page_size: int
    device: torch.device
    sinks: bool = False
    bidirectional_spans: bool = False
    rows: bool = False
    """Whether the layer attends to a cache of rows, as latent and sparse attention do."""


class Native:
    """The backend of Octavo's own kernels, and the base of the others.

    Soft caps, windows and ALiBi are arguments that every backend takes.
    """

    name = "native"
    replayable = True
    """Whether a graph can capture this backend's calls."""
    _tickets: Tensor | None = None
    """Split-K counters, shared by all of a model's layers, as they run one after another."""

    def refusal(self, needs: Needs) -> str | None:
        """The reason why this backend cannot serve such a layer, if there is one."""
        if not needs.rows and not has_kernels(needs.head_size):
            sizes = f"multiples of {HEAD_SIZES.step} up to {HEAD_SIZES[-1]}"
            return f"it takes head sizes that are {sizes}, not {needs.head_size}"
        return None

    def write(
        self, query: Tensor | None, key: Tensor, value: Tensor | None, **options: Any
    ) -> None:
        """`ops.rotate_and_cache`."""
        source = ops if has_kernels(key.shape[2]) else reference
        source.rotate_and_cache(query, key, value, **options)

    def attend(
        self, query: Tensor, cache: ops.KVCache, batch: Batch, group: int, **options: Any
    ) -> Tensor:
        """`ops.attention`, for a layer of the given cache group."""
        sequences = batch.page_tables[group], batch.query_starts, batch.lengths
        if self._tickets is None and ops.is_gpu(query.device):
            self._tickets = split_tickets(query.device)
        options |= {"max_queries": batch.extent.queries, "tickets": self._tickets}
        if batch.chunks and (chunks := prefill.chosen(batch.chunks, query, cache, **options)):
            return prefill.attend_or_withdraw(chunks, query, cache, *sequences, **options)
        return ops.attention(query, cache, *sequences, **options)


class FlashAttn(Native):
    """The backend of the flash-attn package: `flash_attn_varlen_func`, with a block table."""

    name = "flash_attn"
    replayable = False

    def refusal(self, needs: Needs) -> str | None:
        if needs.rows:
            return _NO_ROWS
        if not ops.is_gpu(needs.device):
            return "it needs a GPU"
        if needs.sinks or needs.bidirectional_spans:
            return "it has neither attention sinks nor bidirectional attention within an image"
        if needs.dtype not in (torch.float16, torch.bfloat16):
            return f"it takes float16 and bfloat16, not {needs.dtype}"
        if needs.head_size % 8 or needs.head_size > 256:
            return f"it takes head sizes that are multiples of 8 up to 256, not {needs.head_size}"
        if needs.page_size % 256:
            return f"it needs block_size to be a multiple of 256, not {needs.page_size}"
        if needs.device.type == "cuda" and torch.cuda.get_device_capability(needs.device) < (8, 0):
            return "it needs compute capability 8.0 or later"
        try:
            self._function = import_module("flash_attn").flash_attn_varlen_func
        except (ImportError, AttributeError) as error:
            return f"it cannot be imported ({error}); pip install flash-attn"
        return None

    def attend(
        self, query: Tensor, cache: ops.KVCache, batch: Batch, group: int, **options: Any
    ) -> Tensor:
        window = options.get("window", 0)
        return self._function(
            query,
            cache.keys.transpose(1, 2),
            cache.values.transpose(1, 2),
            cu_seqlens_q=batch.query_starts,
            cu_seqlens_k=pad(batch.lengths.cumsum(0, dtype=torch.int32), (1, 0)),
            max_seqlen_q=batch.extent.queries,
            max_seqlen_k=batch.extent.length,
            softmax_scale=options["scale"],
            causal=options.get("causal", True),
            window_size=(window - 1, 0) if window else (-1, -1),
            softcap=options.get("soft_cap", 0.0),
            alibi_slopes=options.get("alibi_slopes"),
            block_table=batch.page_tables[group],
        )


class Torch(Native):
    """A slow backend for any shape, which gathers each sequence's keys for torch's attention."""

    name = "torch"
    replayable = False

    def refusal(self, needs: Needs) -> str | None:
        if needs.rows:
            return _NO_ROWS
        return f"it has no {needs.dtype} cache" if needs.dtype.itemsize == 1 else None

    def attend(
        self, query: Tensor, cache: ops.KVCache, batch: Batch, group: int, **options: Any
    ) -> Tensor:
        out, starts = query.new_zeros(query.shape), batch.query_starts.tolist()
        window, page_size = options.get("window", 0), cache.keys.shape[2]
        last_keys = options.pop("last_keys", None)
        for index, length in enumerate(batch.lengths.tolist()):
            start, end = starts[index : index + 2]
            if start == end:
                continue
            first = length - (end - start)
            oldest = max(first - window + 1, 0) if window else 0
            at = torch.arange(oldest, length, device=query.device)
            pages = batch.page_tables[group][index, at // page_size]
            keys, values = (x[pages, :, at % page_size] for x in (cache.keys, cache.values))
            heads = (x.to(query.dtype).transpose(0, 1) for x in (query[start:end], keys, values))
            ahead = at - torch.arange(first, length, device=query.device)[:, None]
            in_span = False if last_keys is None else at <= last_keys[start:end, None]
            attended = _attend_densely(*heads, ahead=ahead, in_span=in_span, **options)
            out[start:end] = attended.transpose(0, 1)
        return out


def _attend_densely(
    *heads: Tensor,
    ahead: Tensor,
    in_span: Tensor | bool,
    scale: float,
    causal: bool = True,
    window: int = 0,
    soft_cap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    sinks: Tensor | None = None,
) -> Tensor:
    query, keys, values = heads
    keys, values = (x.repeat_interleave(len(query) // len(x), dim=0) for x in (keys, values))
    seen = (ahead <= 0) | in_span if causal else torch.ones_like(ahead, dtype=torch.bool)
    if window:
        seen &= ahead > -window
    if not soft_cap and alibi_slopes is None and sinks is None:
        return scaled_dot_product_attention(
            query[None], keys[None], values[None], seen, scale=scale
        )[0]
    scores = query.float() @ keys.float().mT * scale
    if soft_cap:
        scores = soft_cap * torch.tanh(scores / soft_cap)
    if alibi_slopes is not None:
        scores += alibi_slopes[:, None, None] * ahead
    weights = scores.masked_fill_(~seen, -torch.inf).softmax(-1)
    if sinks is not None:
        weights *= (scores.logsumexp(-1, keepdim=True) - sinks[:, None, None]).sigmoid()
    return weights.to(values.dtype) @ values


def has_kernels(head_size: int) -> bool:
    """Whether the native kernels take heads of this size."""
    return head_size in HEAD_SIZES


def choose_backend(asked: str, layers: Iterable[Needs]) -> Native:
    """The backend that was asked for, or for `auto` the first that can serve every layer."""
    distinct, refusals = set(layers), []
    for backend in Native(), FlashAttn(), Torch():
        if asked not in ("auto", backend.name):
            continue
        if reason := next(filter(None, map(backend.refusal, distinct)), None):
            refusals.append(f"{backend.name} cannot be used: {reason}")
            continue
        if refusals:
            warnings.warn(f"Attention falls back to {backend.name}; {refusals[0]}", stacklevel=2)
        return backend
    raise InvalidValue(f"attention_backend={asked!r}: {'; '.join(refusals)}", "attention_backend")
