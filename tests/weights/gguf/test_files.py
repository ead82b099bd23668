"""Naming, finding and fetching GGUF files, and what is said of those that cannot be used."""

import json
import logging
import os
import shutil
import struct
import subprocess
import sys

import gguf
import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from octavo.core.options import EngineOptions, ModelOptions
from octavo.executor.distributed import _with_absolute_paths
from octavo.models.inspection import inspect_model
from octavo.weights.gguf import header
from octavo.weights.gguf.selection import choose_model, choose_projector
from octavo.weights.repository import LoadError, Repository
from tests import tiny
from tests.hub import serving
from tests.server.running import Server
from tests.weights.gguf.rewriting import TYPES, rewrite
from tests.weights.gguf.test_families import logprobs

NAME = "acme/model"
HELLO = [{"role": "user", "content": "Hello"}]


@pytest.fixture
def llama(converted):
    return converted / "llama/model.gguf"


@pytest.fixture
def hub(monkeypatch, tmp_path, converted):
    """With a model that takes images, in three quantisations, one of them split."""
    source, folder = converted / "qwen3_vl images", tmp_path / "pushed"
    for tag in "Q4_K_M", "IQ2_S":
        rewrite(source / "model.gguf", folder / f"Tiny-{tag}.gguf", {"general.name": tag * 40})
    rewrite(source / "model.gguf", folder / "Q8_0/Tiny-Q8_0.gguf", split_max_tensors=30)
    for tag in "F16", "F32":
        shutil.copy(source / "mmproj.gguf", folder / f"mmproj-{tag}.gguf")
    (folder / "config.json").write_text('{"model_type": "qwen3_vl"}')
    with serving(monkeypatch, tmp_path / "cache") as hub:
        hub.push(NAME, folder)
        yield hub


def downloaded(hub):
    return {path.split("/", 5)[5] for path in hub.requests if "/resolve/" in path}


def inspect(model, **options):
    return inspect_model(EngineOptions.from_keywords(model=str(model), **options))


def refusal(model, **options):
    with pytest.raises(LoadError) as raised:
        inspect(model, **options)
    assert "\n" not in str(raised.value)
    return str(raised.value)


SPLITS = {f"Q8_0/Tiny-Q8_0-0000{i}-of-00002.gguf" for i in (1, 2)}


@pytest.mark.parametrize(
    ("selector", "options", "files"),
    [
        ("", {}, {"Tiny-Q4_K_M.gguf", "mmproj-F16.gguf"}),
        (":iq2_s", {"mmproj": "none"}, {"Tiny-IQ2_S.gguf"}),
        (":Q8_0", {"mmproj": "mmproj-F32.gguf"}, {*SPLITS, "mmproj-F32.gguf"}),
        (":Tiny-IQ2_S.gguf", {}, {"Tiny-IQ2_S.gguf", "mmproj-F16.gguf"}),
    ],
)
def test_only_the_chosen_files_are_downloaded(selector, options, files, hub, make_llm):
    llm = make_llm(NAME + selector, **options)
    assert logprobs(llm).isfinite().all()
    assert downloaded(hub) == files


def test_a_cached_file_loads_with_the_hub_down(hub, make_llm, monkeypatch):
    expected = logprobs(make_llm(f"{NAME}:Q8_0"))
    hub.down = True
    monkeypatch.setattr("octavo.weights.hub._resolved", {})
    assert torch.equal(logprobs(make_llm(f"{NAME}:Q8_0")), expected)
    assert "Tiny-IQ2_S.gguf of acme/model is not in the cache" in refusal(f"{NAME}:IQ2_S")


def test_an_unknown_architecture_is_refused_before_the_download(hub, llama, tmp_path):
    rewrite(llama, tmp_path / "new/m.gguf", architecture="rwkv7")
    hub.push("acme/new", tmp_path / "new")
    assert refusal("acme/new").startswith("acme/new:m.gguf has the architecture 'rwkv7'")
    assert not list(tmp_path.glob("cache/**/m.gguf"))


def test_sizes_and_choices_are_known_without_a_download(hub):
    sizes = {name: len(data) for name, data in hub.commits[NAME, "main"][1].items()}
    tower = sizes["mmproj-F16.gguf"]
    chosen, others = Repository(ModelOptions(f"{NAME}:Q8_0")).gguf_sizes()
    assert chosen == tower + sum(map(sizes.get, SPLITS))
    assert others == {f"{NAME}:{t}": tower + sizes[f"Tiny-{t}.gguf"] for t in ("Q4_K_M", "IQ2_S")}
    assert refusal(f"{NAME}:Q6_K").endswith(f"as {NAME}:CHOICE, from Q8_0, IQ2_S, Q4_K_M.")
    assert not downloaded(hub)


@pytest.mark.parametrize(
    ("names", "selector", "chosen"),
    [
        ("m.Q4_K.gguf m.Q4_K_M.gguf m.Q4_K_S.gguf", "q4_k", "m.Q4_K.gguf"),
        ("m-BF16.gguf m-F16.gguf mmproj-F16.gguf", "F16", "m-F16.gguf"),
        ("m-IQ4_NL.gguf m-UD-Q4_K_XL.gguf", "Q4_K_XL", "m-UD-Q4_K_XL.gguf"),
        ("m-Q4_K_M.gguf m-UD-Q4_K_M.gguf", "Q4_K_M", "m-Q4_K_M.gguf"),
        ("m-f16.gguf m-q8_0.gguf imatrix.gguf mtp-m-q4_0.gguf", None, "m-q8_0.gguf"),
        ("Q6_K/m-00001-of-00002.gguf Q6_K/m-00002-of-00002.gguf", "Q6_K", None),
        ("a/m-00001-of-00002.gguf a/m-00002-of-00002.gguf", "m-00002-of-00002.gguf", None),
        ("model.gguf", None, None),
    ],
)
def test_names_as_publishers_spell_them(names, selector, chosen):
    assert choose_model(names.split(), selector, "here") == (chosen or names.split()[0])


@pytest.mark.parametrize(
    ("names", "projector"),
    [
        ("a-Q4_0.gguf a-Q8_0.gguf mmproj-model-f32.gguf mmproj-model-f16.gguf", 3),
        ("a-Q4_0.gguf b-Q4_0.gguf mmproj-b-f16.gguf a.mmproj-Q8_0.gguf", 3),
        ("a-Q4_0.gguf b-Q4_0.gguf mmproj-f16.gguf", None),
        ("a-Q4_0.gguf mmproj-b-f16.gguf mmproj-c-f16.gguf", None),
    ],
)
def test_a_projector_is_taken_only_if_it_must_be_the_models(names, projector):
    names = names.split()
    assert choose_projector(names, names[0]) == (projector and names[projector])


def test_a_folder_a_split_and_a_bare_blob_all_name_a_model(llama, tmp_path, make_llm, monkeypatch):
    expected = logprobs(make_llm(llama))
    rewrite(llama, tmp_path / "a/m-Q8_0.gguf", split_max_tensors=15, small_first_shard=True)
    first, *_, last = sorted((tmp_path / "a").iterdir())
    blob = shutil.copy(llama, tmp_path / "sha256-00ff")
    monkeypatch.chdir(tmp_path)
    for name in "a", "a:q8_0", last, blob:
        options = _with_absolute_paths(EngineOptions.from_keywords(model=str(name)))
        assert options.model.model == str(tmp_path / name)
        assert torch.equal(logprobs(make_llm(name)), expected)
    assert "is one of 4 splits" in refusal(shutil.copy(first, tmp_path / "renamed.gguf"))
    last.unlink()
    assert f"lacks {last.name}" in refusal(first)


def test_safetensors_come_first_and_neighbours_are_not_read(llama, tiny_llama, tmp_path):
    folder = shutil.copytree(tiny_llama, tmp_path / "both")
    (folder / "modules.json").write_text("not JSON")
    file = shutil.copy(llama, folder)
    assert inspect(folder, runner="generate").vocab_size == tiny.VOCABULARY
    assert inspect(file).vocab_size == inspect(folder, load_format="gguf").vocab_size == 264
    assert "not load_format='pt'" in refusal(file, load_format="pt")
    assert "mmproj is for a GGUF model" in refusal(folder, mmproj="mmproj.gguf")
    shutil.copy(llama, folder / "other.gguf")
    assert "several GGUF models" in refusal(folder, load_format="gguf")


def test_another_models_projector_is_refused_or_passed_over(converted, tmp_path, caplog):
    model = shutil.copy(converted / "gemma3 images/model.gguf", tmp_path)
    other = shutil.copy(converted / "qwen3_vl images/mmproj.gguf", tmp_path)
    assert "the projector of another model" in refusal(model, mmproj=other)
    assert "is not a projector" in refusal(model, mmproj=model)
    assert "is no file" in refusal(model, mmproj="absent.gguf")
    assert "is a projector; name the language model" in refusal(other)
    with caplog.at_level(logging.WARNING, "octavo"):
        assert inspect(model).encoder is None
    assert caplog.text.count("will take no images") == 1


def test_overrides_apply_to_the_settings_in_the_file(llama, tmp_path, make_llm):
    changed = rewrite(llama, tmp_path / "m.gguf", {"llama.rope.freq_base": 7.0})
    assert not torch.equal(logprobs(make_llm(changed)), expected := logprobs(make_llm(llama)))
    assert torch.equal(logprobs(make_llm(changed, hf_overrides={"rope_theta": 300.0})), expected)
    assert inspect(llama, rope_scaling={"rope_type": "yarn", "factor": 2}).max_length == 256


@pytest.mark.parametrize(
    ("tokens", "ends"),
    [
        (["<|im_end|>", "<|im_start|>"], [2, 260]),
        (["<|end|>"], [2, 260]),
        (["<|end|>", "<|return|>", "<|call|>"], [2, 261, 262]),
    ],
)
def test_stop_tokens_and_sampling_come_from_the_file(tokens, ends, llama, tmp_path, make_llm):
    names = [*map(str, range(260)), *tokens]
    changes = {"tokenizer.ggml.tokens": names, "tokenizer.ggml.token_type": None}
    changes |= {"general.sampling.temp": 0.6, "general.sampling.top_k": 20}
    llm = make_llm(rewrite(llama, tmp_path / "m.gguf", changes))
    defaults = llm.get_default_sampling_params()
    assert (defaults.temperature, defaults.top_k) == (0.6, 20)
    prompt = {"prompt_token_ids": [5]}
    stops = {
        token: tiny.generate(llm, prompt, logit_bias={token: 100}, max_tokens=2)[0].outputs[0]
        for token in (2, 260, 261, 262)
    }
    assert [token for token, each in stops.items() if each.finish_reason == "stop"] == ends


def test_blocks_that_predict_further_tokens_are_passed_over(converted, tmp_path):
    changes = {"qwen3.nextn_predict_layers": 1}
    file = rewrite(converted / "qwen3/model.gguf", tmp_path / "m.gguf", changes)
    names = Repository(ModelOptions(str(file))).gguf.tensors()
    assert {name.split(".")[2] for name in names if ".layers." in name} == {"0"}


def test_what_cannot_be_used_is_named(llama, tmp_path, make_llm):
    path, whole = tmp_path / "m.gguf", llama.read_bytes()
    assert f"there is no file {path}" in refusal(path)
    for content, message in [
        (b"", "cut off after 0 bytes"),
        (whole[:3000], "cut off within its metadata"),
        (whole[:-100], f"cut off after {len(whole) - 100:,} of its {len(whole):,} bytes"),
        (b"<!DOCTYPE html>", "not a GGUF file"),
        (b"version https://git-lfs.github.com/spec/v1\n", "Git LFS pointer"),
        (whole[:4] + struct.pack("<I", 9) + whole[8:], "version 9"),
    ]:
        path.write_bytes(content)
        assert str(path) in (said := refusal(path))
        assert message in said

    at = whole.index(b"output_norm.weight") + len("output_norm.weight") + 12
    for code, name in (TYPES.Q8_K, "Q8_K"), (99, "number 99"):
        path.write_bytes(whole[:at] + struct.pack("<I", code) + whole[at + 4 :])
        assert f"tensor output_norm.weight of {path} has the type {name}," in refusal(path)

    assert "architecture 'rwkv7'" in refusal(rewrite(llama, path, architecture="rwkv7"))
    for changes, message in [
        ({"general.type": "adapter"}, "of the type adapter"),
        ({"llama.context_length": None}, "lacks the setting llama.context_length"),
        ({"llama.block_count": "two"}, "its settings make no sense"),
        ({"llama.rope.scaling.type": "new"}, "rotary scaling 'new'"),
        ({"llama.pooling_type": 4}, "no classifier to rank with"),
    ]:
        assert message in refusal(rewrite(llama, path, changes))

    for store, changes, message in [
        (lambda n, w: None if n == "blk.1.ffn_up.weight" else w, {}, "no tensor .*1.mlp.up_proj"),
        (lambda n, w: w[:-1] if n == "blk.1.attn_q.weight" else w, {}, r"attn_q.* \[63, 32\]"),
        (None, {"llama.feed_forward_length": 64}, r"GGUF metadata implies \[64, 32\]"),
    ]:
        with pytest.raises(LoadError, match=message):
            make_llm(rewrite(llama, path, changes, store))


@settings(max_examples=60, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(st.data())
def test_any_damage_to_a_header_is_harmless_or_one_line(llama, tmp_path, data):
    whole = bytearray(llama.read_bytes())
    whole[data.draw(st.integers(0, header.read_header(llama).length))] = data.draw(
        st.integers(0, 255)
    )
    (path := tmp_path / f"{hash(bytes(whole))}.gguf").write_bytes(whole)
    try:
        Repository(ModelOptions(str(path))).read_json("config.json")
    except LoadError as error:
        said = str(error)
    else:
        said = str(path)
    assert str(path) in said


def test_the_kept_header_is_not_that_of_a_file_that_starts_alike(llama, tmp_path):
    padding = {"general.description": "x" * 70_000}
    for number, name in enumerate("ab"):
        file = rewrite(llama, tmp_path / f"{number}.gguf", padding | {"general.name": name})
        assert header.read_header(file).metadata["general.name"] == name


def test_the_header_is_what_the_library_reads(converted):
    path = converted / "gemma4_text small/model.gguf"
    reader, metadata = gguf.GGUFReader(path), header.whole_metadata(path.read_bytes(), path)
    assert metadata == {key: pytest.approx(each.contents()) for key, each in reader.fields.items()}
    tensors = header.read_header(path).tensors
    assert {n: (t.shape, t.start, t.nbytes) for n, t in tensors.items()} == {
        each.name: (each.data.shape, each.data_offset, each.n_bytes) for each in reader.tensors
    }


@pytest.mark.extended
def test_a_second_start_imports_neither_library(llama, tmp_path):
    code = f"""
import json, sys
from octavo import LLM, SamplingParams
(output,) = LLM({str(llama)!r}).chat({HELLO}, SamplingParams(temperature=0), use_tqdm=False)
print(json.dumps([output.outputs[0].text, sorted(sys.modules.keys() & {{"gguf", "transformers"}})]))
"""
    environment = os.environ | {"OCTAVO_CACHE_DIR": str(tmp_path)}
    run = [sys.executable, "-c", code]
    first, second = (json.loads(subprocess.check_output(run, env=environment)) for _ in range(2))
    assert first[1] == ["gguf", "transformers"]
    assert second == [first[0], []]


@pytest.mark.extended
def test_a_server_chats_from_the_file_alone(llama, tmp_path):
    file = shutil.copy(llama, tmp_path)
    with Server(tmp_path / "log", file) as server:
        reply = server.client.chat.completions.create(
            model=file,
            messages=HELLO,
            max_tokens=30,
            extra_body={"structured_outputs": {"choice": ["yes"]}},
        )
    assert (reply.choices[0].message.content, reply.choices[0].finish_reason) == ("yes", "stop")
    assert reply.usage.prompt_tokens == len(["<s>", *"Hello", "<|im_end|>"])
