"""Hyper-connections: against float64, transformers, and themselves in other batches."""

import random
from types import SimpleNamespace

import pytest
import torch

from octavo import ops
from octavo.ops import reference
from tests.ops.harness import assert_close, compare, moved, strided, threads

EPS = {"eps": 1e-3, "gate_eps": 1e-2}


def weights(logits, n, width):
    return torch.randn(logits, n, width) / (n * width) ** 0.5, *torch.randn(2, logits)


def connection(n, width):
    return *weights((2 + n) * n, n, width), torch.randn(width)


def pending(tokens, n, width, dtype=torch.float32):
    """Streams, a branch's output, and the gates that write it."""
    rows = strided(tokens, n, width, dtype=dtype), strided(tokens, width, dtype=dtype)
    return *rows, torch.rand(tokens, 1 + n, n)


def read(backend, streams, parameters, *written, iterations=3):
    """The streams afterwards, and the op's results."""
    arguments = moved((streams, *parameters, *written), backend.device)
    results = backend.call(ops.read_streams, *arguments, **EPS, iterations=iterations)
    return tuple(each.cpu() for each in (arguments[0], *results))


@pytest.mark.parametrize(("tokens", "n", "width"), [(19, 4, 136), (2, 3, 8), (1, 1, 24), (0, 2, 8)])
def test_each_op(backend, activations, tokens, n, width):
    streams, *written = pending(tokens, n, width, activations)
    compare(backend, "write_streams", streams, *written)
    compare(backend, "collapse_streams", streams)
    compare(backend, "collapse_streams", streams, *weights(n, n, width), **EPS)
    parameters = connection(n, width)
    compare(backend, "read_streams", streams, *parameters, **EPS, iterations=1)

    # The gates are compared from the op's own streams, whose last bit may differ.
    ours, *results = read(backend, streams, parameters, *written)
    reference.write_streams(streams, *written)
    assert_close(ours, streams)
    assert_close(tuple(results), reference.read_streams(ours, *parameters, **EPS, iterations=3))


def test_a_row_wider_than_a_block_and_saturated_gates(backend):
    projection, scales, bias, norm = connection(2, 4104)
    arguments = torch.randn(2, 2, 4104), projection, scales, 300 * bias.sign(), norm
    compare(backend, "read_streams", *arguments, eps=1e-6, gate_eps=1e-6, iterations=20)


def test_a_token_has_the_same_bits_in_any_batch(backend):
    rng, parameters = random.Random(0), connection(4, 264)
    streams, *written = pending(21, 4, 264)
    whole = read(backend, streams, parameters, *written)
    for count in 1, 2, 3:
        rows = rng.sample(range(21), rng.choice([1, 2, 5, 18]))
        with threads(count):
            part = read(backend, streams[rows], parameters, *(each[rows] for each in written))
        assert all(torch.equal(ours, each[rows]) for ours, each in zip(part, whole, strict=True))


def test_they_are_those_of_transformers(backend):
    from transformers.models.deepseek_v4 import modeling_deepseek_v4 as v4

    config = SimpleNamespace(
        hc_mult=4, hc_sinkhorn_iters=3, hc_eps=1e-2, rms_norm_eps=1e-3, hidden_size=40
    )
    theirs, head = v4.DeepseekV4HyperConnection(config), v4.DeepseekV4HyperHead(config)
    for parameter in *theirs.parameters(), *head.parameters():
        parameter.requires_grad_(False).normal_(std=0.1 if parameter.dim() == 2 else 1)
    streams, branch, _ = pending(5, 4, 40)
    post, comb, x = (each[0] for each in theirs(streams[None].contiguous()))
    scales = theirs.scale.repeat_interleave(torch.tensor([4, 4, 16]))
    parameters = theirs.fn.view(24, 4, 40), scales, theirs.base, torch.ones(40)
    _, ours, gates = read(backend, streams, parameters)
    assert_close(ours, theirs.input_norm(x))

    after = post[..., None] * branch[:, None] + comb.mT @ streams
    assert_close(read(backend, streams, parameters, branch, gates)[0], after)
    arguments = after, head.hc_fn.view(4, 4, 40), head.hc_scale.repeat(4), head.hc_base
    ours = backend.call(ops.collapse_streams, *moved(arguments, backend.device), **EPS)
    assert_close(ours, head(after[None])[0])


@pytest.mark.parametrize(
    ("n", "width", "logits", "message"),
    [(5, 8, 35, "1 to 4 streams"), (2, 12, 8, "a multiple of 8"), (4, 8, 25, "projection must")],
)
def test_bad_arguments_are_named(n, width, logits, message):
    arguments = torch.ones(1, n, width), *weights(logits, n, width), torch.ones(width)
    with pytest.raises(ValueError, match=message):
        ops.read_streams(*arguments, **EPS, iterations=1)
