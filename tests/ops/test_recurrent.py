"""The convolution and the scans: against float64, transformers, and themselves cut up."""

import itertools
import random
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.nn.functional as F

from octavo import ops
from octavo.ops import reference
from tests import emulator
from tests.ops.harness import assert_close, ints, moved, strided, threads

SLOTS = 12


class Layer:
    """An op with random parameters. `rows` are its inputs, by name, and `shape` is a state's."""

    def __init__(self, name, rows, parameters, shape):
        self.name, self.rows, self.parameters, self.shape = name, rows, parameters, shape

    def arguments(self, states, lengths, sources, targets, rows=slice(None)):
        return {
            **{name: each[rows] for name, each in self.rows.items()},
            **self.parameters,
            "states": states,
            "query_starts": ints([0, *itertools.accumulate(lengths)]),
            "sources": ints(sources),
            "targets": ints(targets),
        }

    def __call__(self, *args):
        return getattr(ops, self.name)(**self.arguments(*args))


def conv(tokens, dtype=torch.float32, channels=72, taps=4, gated=False, dilation=1):
    names = ("x", "input_gate", "output_gate") if gated else ("x",)
    rows = {name: strided(tokens, channels, dtype=dtype, pad=3 if gated else 8) for name in names}
    parameters = {"weight": torch.randn(taps, channels) / 2, "bias": None, "dilation": dilation}
    if not gated:
        parameters |= {"bias": torch.randn(channels), "activation": "silu"}
    return Layer("causal_conv", rows, parameters, ((taps - 1) * dilation, channels))


def scan(name, names, tokens, dtype, key_heads, heads, key_size, value_size):
    shapes = 2 * [(key_heads, key_size)] + [(heads, value_size), (heads,), (heads,)]
    rows = {
        name: strided(tokens, *shape, dtype=dtype, pad=3)
        for name, shape in zip(names, shapes, strict=False)
    }
    parameters = {"a_log": torch.linspace(-4, 2, heads), "dt_bias": torch.randn(heads)}
    return Layer(name, rows, parameters, (heads, key_size, value_size))


def delta(tokens, dtype=torch.float32, sizes=(2, 4, 24, 40)):
    return scan("gated_delta_rule", ("query", "key", "value", "dt", "beta"), tokens, dtype, *sizes)


def kda(tokens, dtype=torch.float32, sizes=(2, 4, 24, 40), lower_bound=-5.0):
    layer = delta(tokens, dtype, sizes)
    layer.rows["dt"] = strided(tokens, *sizes[1:3], dtype=dtype, pad=3)
    layer.parameters |= {"dt_bias": torch.randn(sizes[1:3]) - 1, "lower_bound": lower_bound}
    return layer


def unbounded_kda(tokens):
    return kda(tokens, lower_bound=0.0)


def mamba(tokens, dtype=torch.float32, sizes=(2, 4, 24, 40)):
    layer = scan("mamba2_scan", ("c", "b", "x", "dt"), tokens, dtype, *sizes)
    layer.rows["c"] /= sizes[2]
    layer.parameters |= {"d": torch.randn(sizes[1]), "dt_limit": (0.1, 1.5)}
    return layer


def short_conv(tokens, dtype=torch.float32):
    return conv(tokens, dtype, channels=37, taps=3, gated=True)


def dilated_conv(tokens, dtype=torch.float32):
    return conv(tokens, dtype, channels=24, dilation=3)


KINDS = [conv, short_conv, dilated_conv, delta, kda, mamba]


def check(backend, layer, lengths, sources, targets, **options):
    """Compare a step with the reference. Padding, and every slot that is no source, holds NaN."""
    used, states = sum(lengths), torch.full((SLOTS, *layer.shape), torch.nan)
    for source, length in zip(sources, lengths, strict=True):
        if source >= 0 and length:
            states[source] = torch.randn(layer.shape)
    for each in layer.rows.values():
        each[used:] = torch.nan
    arguments = layer.arguments(states, lengths, sources, targets) | options
    ours, theirs = moved(arguments, backend.device), moved(arguments, "cpu")
    actual = backend.call(getattr(ops, layer.name), **ours)
    expected = getattr(reference, layer.name)(**theirs)
    assert expected[:used].isfinite().all()
    assert_close((actual[:used], ours), (expected[:used], theirs))


@pytest.mark.parametrize("make", KINDS)
def test_a_step_of_every_kind_of_sequence(backend, activations, make):
    sequences = [
        (0, [0]),  # A decode, in place.
        (-1, [1]),  # A first chunk of one token.
        (99, []),
        (2, [-1] * 15 + [3, 4] + [-1] * 17 + [2]),  # A prefill that leaves snapshots.
        (5, [6]),  # Two hits on one snapshot.
        (5, [-1, -1]),
        (7, [8, 9, 10, 7]),  # Drafts.
        (-1, [-1] * 8 + [11]),
        (99, []),
    ]
    targets = [target for _, own in sequences for target in own] + [-1] * 3
    lengths, sources = [len(own) for _, own in sequences], [source for source, _ in sequences]
    check(backend, make(len(targets), activations), lengths, sources, targets)


@pytest.mark.parametrize("make", KINDS)
def test_no_tokens(backend, make):
    check(backend, make(0), [], [], [])
    check(backend, make(2), [0], [0], [-1, -1])


@pytest.mark.parametrize("make", [delta, kda, mamba])
@pytest.mark.parametrize("sizes", [(1, 1, 1, 2), (1, 2, 128, 64), (2, 2, 256, 6), (1, 3, 65, 34)])
def test_head_sizes(backend, make, sizes):
    check(backend, make(4, sizes=sizes), [3, 1], [0, 1], [-1, 2, 0, 1])


@pytest.mark.parametrize(("taps", "dilation"), [*((taps, 1) for taps in ops.CONV_TAPS), (4, 3)])
def test_a_convolution_updates_its_state_in_place_at_any_length_and_offset(backend, taps, dilation):
    lengths = [6, 2, 1, 3, 11, 2, 4, 7, 2, 1, 18]
    targets = [t for slot, length in enumerate(lengths) for t in [-1] * (length - 1) + [slot]]
    make = partial(conv, taps=taps, dilation=dilation)
    check(backend, make(len(targets), channels=8), lengths, range(11), targets)
    check(
        backend,
        make(4, channels=1100),
        [1] * 3,
        [0, -1, 2],
        [0, 1, 3, -1],
        max_queries=1,
    )


@pytest.mark.parametrize("make", [conv, dilated_conv])
def test_no_block_overwrites_a_state_that_another_has_yet_to_read(make):
    targets = [-1] * 6 + [0] + [-1] * 29 + [1]
    with emulator.SM_89.selected() as gpu, emulator.watched(last_block_first=True):
        check(gpu, make(len(targets)), [7, 30], [0, 1], targets)


@pytest.mark.parametrize("make", [delta, kda, unbounded_kda, mamba])
def test_extreme_gates(backend, make):
    layer = make(6)
    layer.rows["dt"].movedim(0, -1)[:] = torch.tensor([-200, -30, 0, 19, 21, 200])
    if make is not mamba:
        layer.rows["beta"][:] = torch.tensor([200, -200, 30, -30])
        layer.rows["key"][2], layer.rows["query"][3] = 0, 0
    check(backend, layer, [6], [0], [1, 2, 3, 4, 5, 0])


@pytest.mark.parametrize("make", KINDS)
def test_a_token_has_the_same_bits_however_its_sequence_is_cut(cpu, make):
    tokens, rng = 40, random.Random(0)
    layer = make(tokens)
    every = torch.empty(tokens, *layer.shape)
    whole = layer(every, [tokens], [-1], range(tokens))
    for count in 1, 3, 2, 7, 11:
        with threads(count):
            # The pieces run at once, as different sequences, each from the state before it.
            ends = sorted(rng.sample(range(1, tokens), rng.choice([0, 3, 30])))
            sources, lasts = (
                [-1, *(end - 1 for end in ends)],
                [*(end - 1 for end in ends), tokens - 1],
            )
            lengths = [last - source for source, last in zip(sources, lasts, strict=True)]
            targets = [-1] * tokens
            for source, last in zip(sources, lasts, strict=True):
                targets[last] = source % tokens
            states = every.clone()
            assert torch.equal(layer(states, lengths, sources, targets), whole)
            assert torch.equal(states[sources], every[lasts])


@pytest.mark.parametrize("make", KINDS)
def test_a_gpu_decodes_the_bits_that_it_prefills(gpu, make):
    layer, tokens = make(18, torch.bfloat16), 18

    def step(*args):
        ours = moved(layer.arguments(*args), gpu.device)
        return gpu.call(getattr(ops, layer.name), **ours).cpu(), ours["states"].cpu()

    whole, every = step(torch.zeros(2 * tokens, *layer.shape), [tokens], [-1], range(tokens))
    apart, both = step(every, [1] * tokens, range(-1, tokens - 1), range(tokens, 2 * tokens))
    assert torch.equal(apart, whole)
    assert torch.equal(*both.chunk(2))


def from_a_state(backend, layer, tokens):
    """A random state, the op's result from it, and the state afterwards."""
    state = torch.randn(1, *layer.shape)
    ours = moved(layer.arguments(state, [tokens], [0], [-1] * (tokens - 1) + [0]), backend.device)
    return state, backend.call(getattr(ops, layer.name), **ours).cpu(), ours["states"].cpu()


@pytest.mark.parametrize("dilation", [1, 3])
def test_the_convolution_is_torchs(backend, dilation):
    layer = conv(20, dilation=dilation)
    state, out, _ = from_a_state(backend, layer, 20)
    weight, bias = layer.parameters["weight"].T[:, None], layer.parameters["bias"]
    inputs = torch.cat([state[0], layer.rows["x"]]).T
    assert_close(out, F.silu(F.conv1d(inputs, weight, bias, dilation=dilation, groups=len(bias))).T)


def test_the_delta_rule_is_that_of_transformers(backend):
    from transformers.models.qwen3_5.modeling_qwen3_5 import torch_chunk_gated_delta_rule

    layer = delta(70)
    state, *ours = from_a_state(backend, layer, 70)
    query, key, value, a, b = (each[None] for each in layer.rows.values())
    g = -layer.parameters["a_log"].exp() * F.softplus(a + layer.parameters["dt_bias"])
    options = {"output_final_state": True, "use_qk_l2norm_in_kernel": True}
    out, after = torch_chunk_gated_delta_rule(
        query, key, value, g=g, beta=b.sigmoid(), initial_state=state, **options
    )
    assert_close(tuple(ours), (out[0], after))


@pytest.mark.parametrize("make", [kda, unbounded_kda])
def test_kda_is_that_of_transformers(backend, make):
    from transformers.models.glm5_next import modeling_glm5_next as glm

    layer = make(20)
    state, *ours = from_a_state(backend, layer, 20)
    query, key, value, f, b = (each[None] for each in layer.rows.values())
    a_log, dt_bias, bound = layer.parameters.values()
    sizes = {"linear_num_heads": 4, "linear_head_dim": 24, "hidden_size": 8}
    gate = glm.Glm5NextTextForgetGate(SimpleNamespace(**sizes, linear_lower_bound=bound or None))
    gate.f_a_proj = gate.f_b_proj = torch.nn.Identity()
    gate.A_log.data, gate.dt_bias.data = a_log, dt_bias.flatten()
    query, key = (each.repeat_interleave(2, 2) for each in (query, key))
    g = gate(f.flatten(2)).detach()
    out, after = glm.recurrent_kimi_delta_attention(
        query, key, value, g, b.sigmoid(), state, True, use_qk_l2norm_in_kernel=True
    )
    assert_close(tuple(ours), (out[0], after))


def test_the_scan_is_that_of_transformers(backend):
    from transformers.models.nemotron_h.modeling_nemotron_h import mamba2_chunk_scan

    layer = mamba(70)
    state, *ours = from_a_state(backend, layer, 70)
    c, b, x, dt = (each[None] for each in layer.rows.values())
    a_log, dt_bias, d, limit = layer.parameters.values()
    options = {"dt_softplus": True, "dt_limit": limit, "return_final_states": True}
    out, after = mamba2_chunk_scan(x, dt, -a_log.exp(), b, c, 8, d, dt_bias, state.mT, **options)
    assert_close(tuple(ours), (out[0], after.mT))


@pytest.mark.parametrize("make", KINDS)
@pytest.mark.parametrize(
    ("lengths", "sources", "targets", "message"),
    [
        ([2], [3], [-1, 0], "a slot is outside the states"),
        ([2], [0], [3, 0], "a slot is outside the states"),
        ([3], [0], [-1, 0], "query_starts must ascend"),
        ([2, -1], [0, 1], [-1, 0], "query_starts must ascend"),
    ],
)
def test_a_bad_index_raises_and_changes_no_state(make, lengths, sources, targets, message):
    layer = make(2)
    states = torch.ones(3, *layer.shape)
    with pytest.raises(ValueError, match=message):
        layer(states, lengths, sources, targets)
    assert (states == 1).all()


@pytest.mark.parametrize("make", KINDS)
def test_a_gpu_stays_inside_the_states(gpu, make):
    layer = make(4)
    arguments = layer.arguments(torch.ones(4, *layer.shape), [1, 9], [2, -1], [2, 3, 3, 3])
    arguments = moved(arguments, gpu.device)
    whole = arguments["states"]
    gpu.call(getattr(ops, layer.name), **arguments | {"states": whole[:2]})
    assert (whole == 1).all()


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        (lambda: conv(1, taps=5), "from 2 to 4 taps"),
        (lambda: conv(1, torch.bfloat16), "x must be float32"),
        (lambda: delta(1, sizes=(2, 3, 8, 8)), "a multiple of the number of key heads"),
        (lambda: delta(1, sizes=(1, 1, 257, 8)), "from 1 to 256"),
        (lambda: kda(1, lower_bound=1.0), "must be negative"),
        (lambda: mamba(1, sizes=(1, 1, 8, 7)), "must be even"),
    ],
)
def test_bad_arguments_are_named(layer, message):
    layer = layer()
    with pytest.raises(ValueError, match=message):
        layer(torch.ones(1, *layer.shape), [1], [0], [0])
