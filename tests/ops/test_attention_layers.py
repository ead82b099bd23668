"""The attention layers and their backends, beside the same mathematics in plain torch."""

import pytest
import torch
from torch.nn.functional import rms_norm

from octavo import ops
from octavo.layers.attention import PagedAttention, SharedCacheAttention
from octavo.layers.attention_backends import FlashAttn, Native, Needs, Torch
from octavo.layers.base import Batch, Extent
from octavo.layers.norm import Norm, NormSpec
from octavo.layers.rotary import Rotary, RotarySpec
from octavo.weights.checkpoint import Checkpoint
from octavo.weights.loader import Loader
from tests.ops.harness import ints

TOKENS, HEADS, SIZE, WINDOW = 20, 4, 32, 6
CPU = torch.device("cpu")


class Tensors(dict, Checkpoint):
    peek = dict.get
    check_all_read = None

    def read(self, name, *shape):
        return self.setdefault(name, torch.randn(shape))


@pytest.mark.parametrize("backend_type", [Native, Torch])
def test_a_layer_with_every_option_and_one_that_shares_its_cache(backend_type):
    norms = [Norm(name, SIZE, NormSpec(1e-2)) for name in ("q", "k", "later_q")]
    frequencies = torch.rand(SIZE // 2)
    rotary = Rotary(RotarySpec(tuple(frequencies.tolist())), TOKENS)
    options = dict.fromkeys(["value_norm", "keys_as_values", "sinks", "bidirectional_spans"], True)
    source = PagedAttention(
        HEADS, 1, SIZE, scale=0.2, rotary=rotary, window=WINDOW, head_norms=norms[:2], **options
    )
    shared, stored = SharedCacheAttention(source, norms[2]), Tensors()
    assert list(shared.children()) == [norms[2]]
    for layer in *norms, rotary, source:
        layer.load(Loader(stored, torch.float32, CPU))
    source.backend, source.group = backend_type(), 0
    source.cache = ops.KVCache.allocate(2, 1, 16, SIZE, torch.float32)

    at, none = ints(range(TOKENS)), ints([])
    image = (at >= 3) & (at < 15)
    sequence = ints([0, TOKENS]), ints([TOKENS]), none, [at], [ints([[0, 1]])]
    batch = Batch(Extent(*[TOKENS] * 3), at, at, *sequence, none, none, last_keys=14 * image.int())
    projection, later = torch.randn(TOKENS, HEADS + 1, SIZE), torch.randn(TOKENS, HEADS, SIZE)

    def turned(x, norm):
        pairs = torch.complex(*rms_norm(x, [SIZE], norm.weight, 1e-2).chunk(2, -1))
        pairs = pairs * torch.exp(1j * at[:, None, None] * frequencies)
        return torch.cat([pairs.real, pairs.imag], -1)

    keys = turned(projection[:, HEADS:], norms[1])[:, 0]
    values = rms_norm(projection[:, HEADS], [SIZE], eps=1e-2)
    seen = ((at <= at[:, None]) | (image & image[:, None])) & (at > at[:, None] - WINDOW)
    for layer, given in (source, projection), (shared, later):
        scores = turned(given[:, :HEADS], layer.query_norm) @ keys.T * 0.2
        weights = scores.exp() * seen[:, None]
        weights /= weights.sum(-1, keepdim=True) + stored[".sinks"].exp()[:, None]
        found = layer(given.flatten(1).clone(), batch)
        torch.testing.assert_close(found, (weights @ values).flatten(1), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize("need", ["sinks", "bidirectional_spans"])
def test_flash_attn_refuses_what_it_would_ignore(need):
    needs = Needs(64, torch.bfloat16, 256, torch.device("cuda"), **{need: True})
    assert "neither attention sinks nor bidirectional" in FlashAttn().refusal(needs)
