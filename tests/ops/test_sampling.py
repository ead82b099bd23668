import pytest
import torch

from octavo import ops
from tests.ops.harness import compare, ints, strided


def settings(rows, temperature=1.0, min_p=0.0, top_k=0, top_p=1.0):
    return (
        torch.full((rows,), temperature),
        torch.full((rows,), min_p),
        torch.full((rows,), top_k, dtype=torch.int32),
        torch.full((rows,), top_p),
        torch.randint(-(2**63), 2**63 - 1, (rows,)),
        torch.randint(100_000, (rows,), dtype=torch.int32),
    )


@pytest.mark.parametrize("vocabulary", [1, 13, 5003])
@pytest.mark.parametrize(
    "options",
    [
        {"temperature": 0.0},
        {"temperature": 1.0},
        {"temperature": 1e-6},
        {"top_k": 1, "temperature": 100.0},
        {"top_k": 5},
        {"top_p": 0.6},
        {"top_p": 1e-9},
        {"min_p": 0.3},
        {"temperature": 0.7, "min_p": 0.01, "top_k": 40, "top_p": 0.8},
    ],
    ids=str,
)
def test_sample(backend, vocabulary, options):
    compare(backend, "sample", strided(12, vocabulary, pad=3) * 2, *settings(12, **options))


@pytest.mark.parametrize("options", [{"temperature": 0.0}, {"top_k": 3}, {"top_p": 0.5}], ids=str)
def test_ties_masks_and_broken_rows(backend, options):
    logits = torch.randint(-3, 1, (16, 50)).float()
    logits[:, ::3] = -torch.inf
    logits[0], logits[1], logits[2, 5] = -torch.inf, torch.nan, torch.inf
    tokens = compare(backend, "sample", logits, *settings(16, **options))
    assert tokens[:3].tolist() == [-1, -1, -1]


def test_tokens_also_go_to_their_places_in_a_history(backend):
    logits, history = torch.randn(3, 50), torch.full((4, 9), 77, dtype=torch.int32)
    logits[1] = torch.nan
    arguments = logits, *settings(3)[:5], ints([8, 0, 4]), history, ints([3, 0, 3])
    arguments = [each.to(backend.device, copy=True) for each in arguments]
    first, broken, last = ops.sample(*arguments).tolist()
    history[3, 8], history[0, 0], history[3, 4] = first, 0, last
    assert broken == -1 and torch.equal(arguments[-2].cpu(), history)


@pytest.mark.parametrize("varied", ["seed", "position"])
def test_draws_follow_the_softmax(cpu, varied):
    samples, logits = 100_000, torch.randn(20)
    counting, fixed = torch.arange(samples), torch.zeros(samples, dtype=torch.int64)
    seeds, positions = (counting, fixed) if varied == "seed" else (fixed, counting)
    tokens = ops.sample(logits.expand(samples, -1), *settings(samples)[:4], seeds, positions.int())
    expected = logits.softmax(0) * samples
    chi_squared = ((tokens.bincount(minlength=20) - expected) ** 2 / expected).sum()
    assert chi_squared < 43.8  # The 99.9th percentile at 19 degrees of freedom.


@pytest.mark.parametrize(("vocabulary", "count"), [(1, 1), (13, 13), (1001, 0), (49155, 20)])
def test_logprobs(backend, vocabulary, count):
    logits = strided(4, vocabulary, pad=3) * 5
    logits[1] = logits[1].round()
    logits[2, 1::2] = -torch.inf
    compare(backend, "logprobs", logits, torch.randint(vocabulary, (4,)).int(), count)


def test_a_row_with_one_nan_has_no_token_and_no_logprobs(backend):
    logits = torch.randn(2, 50)
    logits[0, 37] = torch.nan
    assert (compare(backend, "sample", logits, *settings(2)) < 0).tolist() == [True, False]
    scores = ops.logprobs(logits.to(backend.device), ints([3, 3]).to(backend.device), 2)
    assert scores.logprobs.isnan().tolist() == [True, False]
    assert scores.top_logprobs.isnan().tolist() == [[True] * 2, [False] * 2]


def test_penalize(backend):
    history = torch.randint(30, (4, 700)).int()
    seen = history, ints([3, 0, 1]), ints([10, 5, 0]), ints([700, 5, 12])
    penalties = torch.tensor([[1.3, 0.5, 1.0], [0.5, 2.0, -1.0], [0.1, 2.0, -0.5]])
    compare(backend, "penalize", strided(3, 41), *seen, *penalties)
