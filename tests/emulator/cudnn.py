"""Stands in for cuDNN's attention, and says nothing about cuDNN itself."""

from contextlib import contextmanager
from unittest import mock

import torch

from octavo.ops import prefill

OP = torch.ops.aten._scaled_dot_product_cudnn_attention


@contextmanager
def standing_in(granule=16, *, flat_lse=False):
    """Yields the set of plans that cuDNN would have made. `flat_lse` is as in older torches."""
    plans = set()

    def attend(query, key, value, *options, scale):
        heads = query, key, value
        assert all(x.stride(3) == 1 and x.data_ptr() % 16 == 0 for x in heads)
        plans.add((*((x.shape, x.stride()) for x in heads), options))
        # Torch itself checks the arguments, and says how the results are laid out.
        shapes = (
            torch.empty_strided(x.shape, x.stride(), dtype=x.dtype, device="meta") for x in heads
        )
        out, lse, *rest = OP(*shapes, *options, scale=scale)
        out, lse = (torch.empty_strided(x.shape, x.stride(), dtype=x.dtype) for x in (out, lse))

        bias, with_lse, dropout, causal, _ = options
        assert bias is None and with_lse and not dropout
        key, value = (x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in (key, value))
        scores = query.double() @ key.double().mT * scale
        if causal:  # Its diagonal starts at the top left.
            scores.masked_fill_(torch.ones_like(scores).triu(1).bool(), -torch.inf)
        out.copy_(scores.softmax(-1) @ value.double())
        lse.copy_(scores.logsumexp(-1).view(lse.shape))
        return out, lse.flatten(2) if flat_lse else lse, *rest

    with mock.patch.multiple(prefill, _cudnn=attend, _has_cudnn=lambda *_: True, GRANULE=granule):
        yield plans
