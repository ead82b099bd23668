"""Choice by measurement, with an injected clock, and whole models on Hopper's kernels."""

import random
import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from unittest import mock

import pytest
import torch
import transformers

from octavo.ops import prefill
from octavo.ops.runtime import choices, fallbacks, invariance
from octavo.ops.runtime.choices import Contest
from octavo.ops.runtime.native import _C
from octavo.runner import kernel_tuning
from octavo.runner.kernel_check import KernelCheck
from octavo.runner.kernel_tuning import KernelTuner
from tests import emulator, tiny
from tests.emulator import cudnn
from tests.models import test_experts
from tests.runner.test_kernel_check import spoil


@pytest.fixture(autouse=True)
def first_start(monkeypatch, tmp_path):
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    with emulator.SM_90.selected():
        yield
    fallbacks.restore()


class Tuner(KernelTuner):
    """Its layers are contests."""

    def _of(self, layer, cached):
        yield layer


def tune(times, least=lambda value: value):
    """Start an engine whose options take these times, by kind. Returns how many were timed."""
    contests = [Contest(kind, 8, list(own), lambda own=own: own.get) for kind, own in times.items()]
    clock = mock.Mock(side_effect=lambda work: work())
    Tuner(torch.device("cpu"), torch.half, mock.Mock(), least, clock)(contests * 2, torch.half)
    return clock.call_count


def chosen(kind="a"):
    return choices.choose(kind, 8, list("xyz"))


FIRST = {"a": {"x": 3, "y": 2, "z": 1}}
LATER = {"a": {"x": 3, "y": 1, "z": 2}}


def test_the_fastest_wins_unless_it_is_about_as_fast_as_the_rule():
    assert tune(FIRST | {"b": {"x": 1, "y": 0.98}, "c": {"x": 1}}) == 5
    assert (chosen("a"), chosen("b"), chosen("c")) == ("z", "x", "x")


def test_a_restart_agrees_and_another_card_or_build_is_timed_again(monkeypatch):
    tune(FIRST)
    choices.forget()
    assert tune(LATER) == 0 and chosen() == "z"
    with replace(emulator.SM_90, processors=4).selected():
        assert tune(LATER) == 3 and chosen() == "y"
    with emulator.SM_90.selected():
        with mock.patch("octavo.runner.kernel_check.build_identity", lambda: (1, 2)):
            assert tune(LATER) == 3
        monkeypatch.setattr(kernel_tuning, "_VERSION", 0)
        assert tune(LATER) == 3


def test_a_damaged_entry_is_timed_again(tmp_path):
    tune(FIRST)
    (file,) = (tmp_path / "cache/kernel-choices").iterdir()
    file.write_text(file.read_text().replace('"value":2', '"value":0'))
    assert tune(LATER) == 3 and chosen() == "y" and tune(FIRST) == 0


def test_a_winner_that_cannot_be_kept_is_not_used(tmp_path):
    (tmp_path / "cache").touch()
    tune(FIRST)
    assert chosen() == "x"


def test_of_two_engines_that_start_together_the_first_to_finish_decides():
    def overtaken():
        tune(FIRST)
        return LATER["a"].get

    contest = Contest("a", 8, list("xyz"), overtaken)
    Tuner(torch.device("cpu"), torch.half, mock.Mock(), lambda x: x, lambda f: f())(
        [contest], torch.half
    )
    assert chosen() == "z"


def test_ranks_on_different_machines_agree_and_still_do_after_a_restart(tmp_path, monkeypatch):
    barrier, values, own = threading.Barrier(3, timeout=30), [0] * 3, threading.local()
    monkeypatch.setattr("octavo.core.system.disk_cache.cache_folder", lambda: own.folder)
    monkeypatch.setattr(choices, "remember", lambda kind, won: own.won.update({kind: won[8]}))

    def least(rank, value):
        values[rank] = value
        barrier.wait()
        result = min(values)
        barrier.wait()
        return result

    def start(rank, times):
        own.folder, own.won = tmp_path / str(rank), {}
        tune(times, partial(least, rank))
        return own.won

    ranks = [FIRST | {"b": {"x": 2, "y": 1}}, LATER, {}]  # As in a pipeline, their layers differ.
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(start, range(3), ranks)) == [{"a": "y", "b": "y"}, {"a": "y"}, {}]
    own.folder = tmp_path / "0"
    own.won = {}
    assert tune(FIRST) == 0 and own.won == {"a": "y"}


def test_batch_invariance_reads_no_clock():
    with invariance.batch_invariant():
        assert tune(FIRST) == 0
    tune(FIRST)
    with invariance.batch_invariant():
        assert chosen() == "x"


SMALL = {"max_num_batched_tokens": 32, "max_num_seqs": 2, "num_gpu_blocks_override": 12}


def error_of(llm, model):
    prompts = [tiny.random_prompt(random.Random(0), length) for length in (3, 61)]
    scored = {"temperature": 0, "logprobs": 1, "prompt_logprobs": 1, "max_tokens": 2}
    outputs = tiny.generate(llm, prompts, ignore_eos=True, **scored)
    return torch.cat([tiny.logprob_errors(output, model) for output in outputs]).mean()


@pytest.fixture
def calls(monkeypatch):
    """Notes the calls of the kernels that go with a library's."""
    kernels = mock.Mock()
    for name in "grouped_experts", "split_matmul", "merge_attention":
        getattr(kernels, name).side_effect = getattr(_C, name)
        monkeypatch.setattr(_C, name, getattr(kernels, name))
    return kernels


@pytest.mark.extended
def test_a_model_takes_the_winners_and_nothing_is_timed_in_a_step(
    make_llm, tmp_path, calls, monkeypatch
):
    timed = []

    def clock(work):
        timed.append(work())
        return 1 if work.args[0] in ("cutlass", "cudnn") else 2

    monkeypatch.setattr("octavo.runner.runner.KernelTuner", partial(KernelTuner, stopwatch=clock))
    monkeypatch.setattr(prefill, "MOST_GRANULES", 2)
    model = test_experts.save(tmp_path, "qwen3_moe", num_hidden_layers=2)
    with cudnn.standing_in():
        llm = make_llm(tmp_path, dtype="float16", **SMALL)
        assert timed
        timed.clear(), calls.reset_mock()
        assert error_of(llm, model) < 0.01
    assert not timed and calls.grouped_experts.called
    assert any(call.args[4] is not None for call in calls.merge_attention.mock_calls), "no prefix"


@pytest.mark.extended
@pytest.mark.parametrize(
    ("spoiled", "named", "successor", "mode"),
    [
        ("merge_attention", "cudnn_attention", "Octavo's attention", None),
        ("grouped_experts", "grouped_experts (plain)", "expert_matmul", None),
        ("grouped_experts", "grouped_experts (fp8)", "expert_matmul", "fp8"),
        ("split_matmul", "split_matmul (fp8)", "scaled_matmul", "fp8"),
    ],
)
def test_a_wrong_path_gives_way(
    make_llm, tmp_path, monkeypatch, caplog, spoiled, named, successor, mode
):
    sizes = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 1}
    sizes |= {"num_attention_heads": 2, "num_key_value_heads": 1, "num_local_experts": 2}
    model = tiny.save_model(tmp_path, transformers.MixtralConfig(**tiny.LLAMA | sizes))
    start = partial(make_llm, tmp_path, dtype="float16", quantization=mode, **SMALL)
    with cudnn.standing_in():
        with mock.patch.object(KernelCheck, "__call__", return_value=False):
            allowed = 1.1 * error_of(start(), model) if mode else 0.01
        spoil(monkeypatch, spoiled)
        llm = start()
        monkeypatch.setattr(_C, spoiled, mock.Mock(side_effect=AssertionError))
        assert error_of(llm, model) < allowed
    (line,) = caplog.messages
    assert f"The kernel {named} " in line and f"Using {successor} instead" in line
