"""Real models whose prefixes come back from host memory and disk, compared with computing them."""

import errno
import os
import random
import shutil
import stat
import subprocess
import sys
import threading

import pytest
import torch
import transformers

from octavo import SamplingParams, ops
from octavo.engine.offload import restorer
from octavo.runner.offload import writer
from octavo.runner.offload.copiers import Copier
from octavo.runner.offload.disk import DiskTier
from tests import tiny, tiny_gemma4, tiny_hybrids, tiny_latent, tiny_media
from tests.frontend.inputs.test_lora import save_adapter
from tests.models.test_families import FAMILIES
from tests.ops.harness import GPU_BACKENDS
from tests.waiting import wait_until

PROMPTS = [tiny.random_prompt(random.Random(seed), 70) for seed in range(4)]
PARAMS = SamplingParams(temperature=0, logprobs=3, max_tokens=3, ignore_eos=True)
SMALL = {"num_gpu_blocks_override": 12, "max_num_seqs": 4, "max_num_batched_tokens": 48}
HIT = 64


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    """A busy machine is no hung disk."""
    monkeypatch.setattr(restorer, "_FIND_SECONDS", 600)
    monkeypatch.setattr(restorer, "_LOAD_SECONDS", 600)


def ask(llm, prompts=PROMPTS, **options):
    """The logprobs and the hit of each prompt, asked one after another."""
    outputs = [llm.generate(each, PARAMS, use_tqdm=False, **options)[0] for each in prompts]
    return [o.outputs[0].logprobs for o in outputs], [o.num_cached_tokens for o in outputs]


def entries(folder):
    return sorted(folder.glob("octavo-prefixes/*/*/*"))


@pytest.fixture
def once(make_llm, tmp_path):
    """Starts an engine on the test's folder, asks it, and closes it."""

    def run(*model, prompts=PROMPTS, lora_request=None, **options):
        with make_llm(
            *model, **SMALL | {"kv_offloading_dir": str(tmp_path / "kv")} | options
        ) as llm:
            return ask(llm, prompts, lora_request=lora_request)

    return run


def save(folder, name):
    if name in tiny_hybrids.FAMILIES:
        tiny_hybrids.save(folder, name)
    elif name == "deepseek_v3":
        tiny_latent.save_deepseek(folder)
    elif name in tiny_gemma4.FAMILIES:
        tiny_gemma4.save(folder, name)
    else:
        tiny.save_model(folder, transformers.AutoConfig.for_model(name, **FAMILIES[name]))
    return folder


def check_both_tiers(make_llm, once, model, prompts=PROMPTS, **options):
    options, hits = SMALL | options, [HIT] * len(prompts)
    llm = make_llm(model, **options | {"kv_offloading_size": 0.01})
    expected, first_hits = ask(llm, prompts)
    assert not any(first_hits) and ask(llm, prompts) == (expected, hits)
    assert llm._engine.stats().offload_loaded >= HIT
    assert once(model, prompts=prompts, **options) == (expected, first_hits)
    assert once(model, prompts=prompts, **options) == (expected, hits)


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("llama", {"kv_cache_dtype": "fp8"}),
        ("gemma2", {}),
        ("qwen3_5_text", {"num_state_slots": 3}),
        ("lfm2", {"num_state_slots": 3, "pipeline_parallel_size": 3}),
        ("llama", {"tensor_parallel_size": 2}),
        *(
            pytest.param(*case, marks=pytest.mark.extended)
            for case in [
                ("gemma4_text small", {"num_gpu_blocks_override": 24}),  # Layers share caches.
                ("gemma4_text dense", {"num_gpu_blocks_override": 24}),  # Heads of two sizes.
                ("qwen4_moe_text", {"num_state_slots": 3}),
                ("nemotron_h", {"num_state_slots": 3, "tensor_parallel_size": 2}),
                ("deepseek_v3", {"kv_cache_dtype": "fp8", "pipeline_parallel_size": 2}),
                ("llama", {"model_impl": "transformers"}),
            ]
        ),
    ],
    ids=str,
)
def test_a_prefix_comes_back_bit_for_bit(make_llm, once, tmp_path, threaded_ranks, name, options):
    check_both_tiers(make_llm, once, save(tmp_path, name), device="cpu", **options)


@pytest.mark.parametrize("method", ["read", "write_for_load"])
def test_a_copy_without_memory_costs_only_its_prefix(make_llm, monkeypatch, method):
    def fail(*_):
        raise torch.OutOfMemoryError

    ordered = threading.Event()
    monkeypatch.setattr(Copier, method, fail)
    monkeypatch.setattr(Copier, "cancel_loads", lambda _: ordered.set())
    llm = make_llm(**SMALL, kv_offloading_size=0.01, device="cpu")
    expected, _ = ask(llm)
    assert ask(llm)[0] == expected and not llm._engine.stats().offload_loaded
    assert ordered.is_set() == (method == "write_for_load")


def test_a_model_without_attention_needs_only_its_snapshots(make_llm, once, tmp_path):
    tiny_hybrids.save(tmp_path, "granitemoehybrid", layer_types=["mamba"], num_hidden_layers=1)
    check_both_tiers(make_llm, once, tmp_path, device="cpu", num_state_slots=3)
    assert {file.suffix for file in entries(tmp_path / "kv")} == {".state"}


def test_a_draft_model_drafts_after_a_load(make_llm, once, tiny_llama):
    drafts = {"model": str(tiny_llama), "num_speculative_tokens": 2}
    check_both_tiers(make_llm, once, tiny_llama, device="cpu", speculative_config=drafts)


@pytest.mark.gpu
@pytest.mark.parametrize("name", ["llama", pytest.param("lfm2", marks=pytest.mark.extended)])
def test_on_a_gpu(make_llm, once, tmp_path, name):
    options = {"num_gpu_blocks_override": 6, "max_num_batched_tokens": 64}
    options |= {"num_state_slots": 3} if name == "lfm2" else {}
    with GPU_BACKENDS[0].selected() as gpu:
        model = save(tmp_path, name)
        check_both_tiers(make_llm, once, model, PROMPTS[:2], device=gpu.device, **options)
        assert make_llm(model, device=gpu.device, **SMALL).requests.limits.offloading


def test_a_cpu_has_no_tier_by_default(make_llm):
    assert make_llm(device="cpu").requests.limits.offloading is None


def test_whatever_shapes_an_entry_is_in_its_key(once, tmp_path, tiny_llama, threaded_ranks):
    first = PROMPTS[:1]

    def hit(*model, prompts=first, **options):
        return once(*model, prompts=prompts, device="cpu", **options)[1][0]

    copy = shutil.copytree(tiny_llama, tmp_path / "copy")
    assert [hit(), hit(), hit(copy, max_num_batched_tokens=7, seed=3)] == [0, HIT, HIT]
    for other in (
        {"dtype": "float16"},
        {"quantization": "int8"},
        {"kv_cache_dtype": "fp8"},
        {"block_size": 32},
        {"hf_overrides": {"rms_norm_eps": 0.1}},
        {"rope_scaling": {"rope_type": "linear", "factor": 2}},
        {"load_format": "dummy"},
        {"tensor_parallel_size": 2},
        {"prompts": [first[0] | {"cache_salt": "mine"}]},
    ):
        assert hit(**other) == 0, other
    level = ops.cpu_level()
    if level != "portable":
        try:
            ops.set_cpu_level("portable")
            assert hit() == 0
        finally:
            ops.set_cpu_level(level)

    config = copy / "config.json"
    text = config.read_text()
    config.write_text(text.replace("1e-06", "1e-03"))
    assert hit(copy) == 0
    config.write_text(text)
    weights, before = copy / "model.safetensors", (copy / "model.safetensors").stat()
    content = bytearray(weights.read_bytes())
    content[-4] ^= 1
    weights.write_bytes(content)
    os.utime(weights, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert hit(copy) == 0 and hit() == HIT


def test_adapters_are_told_apart_by_content(once, tmp_path, tiny_llama):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)

    def hit(folder, seed):
        _, adapter = save_adapter(tmp_path / folder, base, seed)
        return once(prompts=PROMPTS[:1], enable_lora=True, lora_request=adapter)[1][0]

    assert [hit("a", 1), hit("a", 2), hit("b", 1)] == [0, 0, HIT]


def test_images_are_told_apart(once, tiny_llava):
    def answer(seed):
        prompt = tiny_media.with_images("<image>" + "a picture " * 6, tiny_media.picture(seed))
        (logprobs,), (hit,) = once(tiny_llava, prompts=[prompt], skip_tokenizer_init=False)
        return logprobs, hit

    (expected, _), (_, other), (again, hit) = answer(1), answer(2), answer(1)
    assert other == 0 and hit >= 48 and again == expected


def test_new_weights_in_a_running_engine_find_no_old_entry(make_llm, tmp_path, tiny_llama):
    model = shutil.copytree(tiny_llama, tmp_path / "model")
    llm = make_llm(model, kv_offloading_dir=str(tmp_path), kv_offloading_size=0.01, **SMALL)
    ask(llm)
    changed = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    with torch.no_grad():
        changed.model.layers[0].mlp.down_proj.weight.neg_()
    changed.save_pretrained(model)
    llm._engine.executor.runner.load_weights()
    llm._engine.reset()
    assert ask(llm) == ask(make_llm(model))


@pytest.mark.parametrize("damage", ["cut", "longer", "bit", "zeros", "swapped", "gone", "pipe"])
def test_a_damaged_file_is_a_miss_and_is_mended(once, tmp_path, damage):
    expected, _ = once(prompts=PROMPTS[:1])
    first, _, third, _ = sorted(entries(tmp_path / "kv"), key=lambda f: -f.stat().st_mtime_ns)
    content = third.read_bytes()
    third.unlink()
    if damage == "pipe":
        os.mkfifo(third)
    elif damage != "gone":
        wrong = {"cut": content[:-1], "longer": content + b"\0", "zeros": bytes(len(content))}
        wrong |= {"bit": bytes([content[0] ^ 1]) + content[1:], "swapped": first.read_bytes()}
        third.write_bytes(wrong[damage])
    assert once(prompts=PROMPTS[:1]) == (expected, [32])
    assert third.read_bytes() == content


def test_the_least_recently_used_leave_a_full_folder_and_files_are_private(once, tmp_path):
    budget = {"kv_offloading_disk_size": 10 * 8192 / 2**30}  # Ten files: two and a half prompts.
    a, b, c, _ = PROMPTS
    for prompt in a, b, a, c:
        once(prompts=[prompt], **budget)
    assert len(entries(tmp_path / "kv")) == 10
    assert once(prompts=[a, c, b])[1] == [HIT, HIT, 32]
    for path in tmp_path.glob("kv/**/*"):
        assert not stat.S_IMODE(path.stat().st_mode) & 0o077, path


def test_a_full_disk_is_left_alone_for_a_while(make_llm, tmp_path, monkeypatch, caplog):
    expected, _ = ask(make_llm())
    llm = make_llm(kv_offloading_dir=tmp_path, **SMALL)
    with tiny.full_disk(room=1000):
        assert ask(llm)[0] == ask(llm)[0] == expected
        wait_until(lambda: llm._engine.stats().offload_disk_errors or llm._engine.step())
    assert not entries(tmp_path) and caplog.text.count(os.strerror(errno.EFBIG)) == 1
    llm._engine.executor.runner.offload.tiers._writer._paused_until = 0
    ask(llm)
    wait_until(lambda: len(entries(tmp_path)) == 16)


@pytest.mark.parametrize("backlog", [0, 1 << 20])
def test_no_step_waits_for_the_disk_and_closing_writes_all(
    make_llm, once, tmp_path, monkeypatch, backlog
):
    write, awake = DiskTier.write, threading.Event()
    monkeypatch.setattr(DiskTier, "write", lambda *args: awake.wait() and write(*args))
    monkeypatch.setattr(writer, "_BACKLOG_BYTES", backlog)  # Without one, host memory has them.
    tiers = {
        "kv_offloading_dir": str(tmp_path / "kv"),
        "kv_offloading_size": 0 if backlog else 0.01,
    }
    llm = make_llm(**tiers, **SMALL)
    try:
        expected, _ = ask(llm)
        assert ask(llm) == (expected, [HIT] * 4) and not entries(tmp_path / "kv")
    finally:
        awake.set()
    llm.close()
    assert once() == (expected, [HIT] * 4)


def test_a_reset_clears_every_tier_of_this_model_only(make_llm, once, tmp_path):
    once(dtype="float16")
    others = entries(tmp_path / "kv")
    llm = make_llm(kv_offloading_dir=str(tmp_path / "kv"), kv_offloading_size=0.01, **SMALL)
    ask(llm)
    assert llm.reset_prefix_cache() and entries(tmp_path / "kv") == others
    assert llm._engine.stats().offload_host_bytes == 0 and ask(llm)[1] == [0] * 4


def test_options_that_cannot_be_honoured_are_refused(make_llm, tmp_path):
    (tmp_path / "file").touch()
    (tmp_path / "octavo-prefixes").symlink_to(tmp_path)
    for options, error in [
        ({"kv_offloading_dir": str(tmp_path / "file")}, "cannot use kv_offloading_dir"),
        ({"kv_offloading_dir": str(tmp_path)}, "is a link"),
        ({"kv_offloading_dir": ""}, "is empty"),
        ({"kv_offloading_disk_size": 1}, "needs kv_offloading_dir"),
        ({"kv_offloading_size": 1, "enable_prefix_caching": False}, "needs enable_prefix_caching"),
        ({"kv_offloading_size": 1e6}, "is free; lower it"),
        ({"kv_offloading_backend": "lmcache"}, "kv_offloading_backend"),
    ]:
        with pytest.raises(ValueError, match=error):
            make_llm(**options)


@pytest.mark.extended
def test_a_program_that_never_closes_its_ranks_leaves_its_prefixes(once, tmp_path, tiny_llama):
    options = SMALL | {"kv_offloading_dir": str(tmp_path / "kv"), "tensor_parallel_size": 2}
    code = f"""
from octavo import LLM
llm = LLM({str(tiny_llama)!r}, skip_tokenizer_init=True, **{options})
llm.generate({PROMPTS})
"""
    subprocess.run([sys.executable, "-c", code], check=True)
    assert once(**options)[1] == [HIT] * 4
