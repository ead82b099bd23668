"""The ops of gated residual streams, and the norm across ranks, against float64."""

import pytest
import torch
import torch.nn.functional as F

from octavo import ops
from tests.ops.harness import assert_close, compare, moved, strided

WIDTHS = pytest.mark.parametrize("width", [37, 264])


def streams_of(tokens, width, dtype):
    return strided(tokens, 3 * width, dtype=dtype).unflatten(1, (3, width))


def calls(tokens, width, dtype):
    streams, other = (streams_of(tokens, width, dtype) for _ in range(2))
    branch, gates = strided(tokens, width, dtype=dtype), strided(tokens, 3, dtype=dtype, pad=1)
    weights = 1 + torch.randn(2, 3, width) / 4
    return [
        ("add_to_streams", (streams, branch, gates), {}),
        ("norm_streams", (streams, weights[0]), {"eps": 0.1}),
        ("norm_streams", (streams, weights[0], branch, gates), {"eps": 0.1}),
        ("gated_sum", (streams, other), {}),
        ("inject_value", (streams, other, branch, *weights), {"eps": 0.1}),
        ("mean_squares", (streams.flatten(1), 2 * width), {}),
    ]


@WIDTHS
def test_each_op_matches_its_reference(backend, activations, width):
    for name, args, options in calls(2, width, activations):
        compare(backend, name, *args, **options)
    x, squares = strided(2, 3 * width, dtype=activations), torch.rand(2, 2) + 1
    compare(backend, "norm_by_squares", x, squares, torch.randn(3 * width), width, eps=0.1, ranks=3)


def test_rows_wider_than_a_block_and_no_rows(backend):
    for name, args, options in calls(1, 601, torch.float32) + calls(0, 8, torch.float32):
        compare(backend, name, *args, **options)


def test_a_token_has_the_same_bits_in_any_batch(backend):
    for name, args, options in calls(4, 72, torch.float32)[1:]:
        last = tuple(x[3:] if torch.is_tensor(x) and len(x) == 4 else x for x in args)
        whole, alone = (
            backend.call(getattr(ops, name), *moved(each, backend.device), **options)
            for each in (args, last)
        )
        assert torch.equal(whole[3:], alone), name


def test_a_write_has_the_same_bits_alone_as_before_a_norm(backend, activations):
    streams, branch, gates = moved(calls(2, 72, activations)[0][1], backend.device)
    fused, weight = streams.clone(), torch.ones(3, 72, device=backend.device)
    normed = ops.norm_streams(fused, weight, branch, gates, eps=1e-6)
    ops.add_to_streams(streams, branch, gates)
    assert torch.equal(streams, fused)
    assert torch.equal(ops.norm_streams(streams, weight, eps=1e-6), normed)


def test_a_match_of_zero_lets_half_the_value_in(backend):
    streams, weight = torch.zeros(1, 2, 16), torch.ones(2, 16)
    arguments = streams, torch.randn(1, 2, 16), torch.ones(1, 16), weight, weight
    streams, *others = moved(arguments, backend.device)
    ops.inject_value(streams, *others, eps=1e-6)
    assert (streams == 0.5).all()


def test_ranks_that_sum_their_squares_give_the_whole_norm(backend):
    """Four ranks have a quarter of the queries each, and share two halves of the keys."""
    queries, keys = torch.randn(3, 64), torch.randn(3, 32) * 5

    def by_rank(queries, keys):
        return [
            torch.cat([q, keys.chunk(2, 1)[r // 2]], 1) for r, q in enumerate(queries.chunk(4, 1))
        ]

    held = moved(tuple(by_rank(queries, keys)), backend.device)
    squares, weight = sum(ops.mean_squares(x, 16) for x in held), torch.ones_like(held[0][0])
    for x in held:
        ops.norm_by_squares(x, squares, weight, 16, eps=0.1, ranks=4)
    whole = (F.rms_norm(x, x.shape[1:], eps=0.1) for x in (queries, keys))
    assert_close(held, tuple(by_rank(*whole)))


def test_bad_arguments_are_named():
    streams, weight = torch.zeros(1, 2, 8), torch.ones(2, 8)
    with pytest.raises(ValueError, match="a branch and its gates go together"):
        ops.norm_streams(streams, weight, torch.zeros(1, 8), eps=0)
    with pytest.raises(ValueError, match="weight must have shape"):
        ops.norm_streams(streams, weight[:1], eps=0)
    with pytest.raises(ValueError, match="split must leave a column"):
        ops.mean_squares(weight, 8)
