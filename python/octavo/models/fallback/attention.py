"""Our paged attention in transformers' attention interface, and learning what a layer asks of it.

A layer's mask says which keys it sees, so the mask is read and no setting is trusted.
"""

import inspect
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from typing import Any

import torch
from torch import Tensor, nn
from transformers import AttentionInterface, AttentionMaskInterface

from octavo.layers.attention import PagedAttention
from octavo.layers.base import Batch
from octavo.weights.repository import LoadError

IMPLEMENTATION = "octavo"
"""The `attn_implementation` that reaches this module."""
NO_INTERFACE = "it does not use transformers' attention interface"

Attend = Callable[..., Tensor]
"""Attention, given `[tokens, heads, head_size]` queries, keys and values, and keywords."""

_HARMLESS = {
    *("dropout", "is_causal", "sliding_window", "position_ids", "use_cache", "logits_to_keep"),
    *("output_attentions", "output_hidden_states", "output_router_logits", "return_dict"),
}
# Context variables, as not every family hands its keywords down to attention.
_attend: ContextVar[Attend] = ContextVar("attend")
_wants_masks = ContextVar("wants_masks", default=False)


@contextmanager
def attending(attend: Attend, masks: bool = False) -> Iterator[None]:
    """Send every call of attention to `attend`, with its mask only if `masks` is set."""
    tokens = _attend.set(attend), _wants_masks.set(masks)
    try:
        yield
    finally:
        _attend.reset(tokens[0])
        _wants_masks.reset(tokens[1])


def _attention(module: Any, q: Tensor, k: Tensor, v: Tensor, *mask: Any, **options: Any) -> Any:
    query, key, value = (each[0].transpose(0, 1).contiguous() for each in (q, k, v))
    options = {"attention_mask": mask[0]} | options if mask else options
    return _attend.get()(query, key, value, module=module, **options)[None], None


def _mask(*, q_length: int, kv_length: int, mask_function: Any, device: Any, **_: Any) -> Any:
    """A mask that carries its rule, which is lost if the family changes the mask."""
    if not _wants_masks.get():
        return None
    mask: Any = torch.zeros(1, 1, q_length, kv_length, device=device)
    mask.sees = lambda queries, keys: mask_function(0, 0, torch.as_tensor(queries), keys)
    return mask


AttentionInterface.register(IMPLEMENTATION, _attention)
AttentionMaskInterface.register(IMPLEMENTATION, _mask)


def causal(query: Tensor, key: Tensor, value: Tensor, **_: Any) -> Tensor:
    """Plain causal attention within one call, with no cache: an `Attend` for probing a model."""
    q, k, v = (each.transpose(0, 1) for each in (query, key, value))
    out = nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True)
    return out.transpose(0, 1).contiguous()


class FallbackAttention(PagedAttention):
    """The paged layer that one call of transformers' attention interface asks for.

    Values that are narrower than their keys, as latent attention's are, are padded in the cache.
    """

    def __init__(
        self, name: str, max_length: int, query: Tensor, key: Tensor, value: Tensor, **options: Any
    ) -> None:
        _, heads, size = query.shape
        if value.shape[:2] != key.shape[:2] or value.shape[2] > size:
            raise LoadError("its values are larger than its keys")
        if len(key) != len(query):
            raise LoadError("it attends to more than its tokens")
        super().__init__(
            heads,
            key.shape[1],
            size,
            scale=float(options.pop("scaling", None) or size**-0.5),
            window=_window_of(options.pop("attention_mask", None), max_length),
            soft_cap=options.pop("softcap", None) or 0.0,
            sinks=options.pop("s_aux", None) is not None,
            name=name,
        )
        self.value_size = value.shape[2]
        for option, given in options.items():
            if given is not None and given is not False and option not in _HARMLESS:
                raise LoadError(f"its attention takes {option}, which is not implemented")

    def attend(self, query: Tensor, key: Tensor, value: Tensor, batch: Batch) -> Tensor:
        if self.value_size == self.head_size:
            return super().attend(query, key, value, batch)
        padded = nn.functional.pad(value, (0, self.head_size - self.value_size))
        return super().attend(query, key, padded, batch)[..., : self.value_size].contiguous()

    def check_against(self, module: Any, device: torch.device, **options: Any) -> None:
        """Raise unless the family's own eager attention computes what this layer will."""
        eager = getattr(inspect.getmodule(module), "eager_attention_forward", None)
        if eager is None:
            return
        generator = torch.Generator().manual_seed(0)
        query, key, value = (
            (torch.randn(1, heads, 3, size, generator=generator) * 2).to(device)
            for heads, size in (
                (self.heads, self.head_size),
                (self.kv_heads, self.head_size),
                (self.kv_heads, self.value_size),
            )
        )
        options["attention_mask"] = torch.zeros(1, 1, 3, 3, device=device)
        theirs = eager(module, query, key, value, **options)[0].transpose(1, 2)
        key, value = (x.repeat_interleave(self.heads // self.kv_heads, 1) for x in (key, value))
        scores = query @ key.mT * self.scale
        if self.soft_cap:
            scores = (scores / self.soft_cap).tanh() * self.soft_cap
        if self.has_sinks:
            scores = torch.cat([scores, module.sinks.view(1, -1, 1, 1).expand(1, -1, 3, 1)], dim=3)
        if not torch.allclose(theirs, scores.softmax(-1)[..., :3] @ value, rtol=1e-2, atol=1e-3):
            raise LoadError(f"{self.name} computes more than attention")


def _window_of(mask: Any, max_length: int) -> int:
    """The sliding window of a causal mask, or 0. Raises if the mask is of any other kind."""
    if not hasattr(mask, "sees"):
        raise LoadError("its attention is not causal" if mask is None else "it edits its masks")
    keys, last = torch.arange(max_length), max_length - 1
    try:
        if mask.sees(0, keys)[1:].any():
            raise LoadError("its attention is not causal")
    except IndexError:
        raise LoadError("its masks depend on its tokens") from None
    window = int(mask.sees(last, keys).sum())
    # The first query that no longer sees token 0 shows where a chunk would end.
    reach = int(mask.sees(keys, keys[0]).sum())
    for query in {min(each, last) for each in (window - 1, window, reach, last // 2, last)}:
        if not torch.equal(mask.sees(query, keys), (keys <= query) & (keys > query - window)):
            raise LoadError(f"its attention is not plainly causal beyond max_model_len={reach}")
    return window if window < max_length else 0
