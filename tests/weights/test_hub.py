"""Models on a Hub that moves on, goes down or asks for a token."""

import json
import random
import shutil

import huggingface_hub
import pytest
import transformers
from safetensors.torch import load_file, save_file

from octavo import LoRARequest
from octavo.core.options import EngineOptions
from octavo.frontend.pinning import pinned
from tests import tiny, tiny_media
from tests.frontend.inputs.test_lora import LORA, error_with, save_adapter
from tests.hub import serving
from tests.server.running import Server

NAME = "acme/model"
PROMPT = tiny.random_prompt(random.Random(0), 12)
MODULES = [
    {"path": "", "type": "sentence_transformers.models.Transformer"},
    {"path": "1_Pooling", "type": "sentence_transformers.models.Pooling"},
]


@pytest.fixture
def cache(tmp_path):
    return tmp_path / "cache"


@pytest.fixture
def hub(monkeypatch, cache):
    with serving(monkeypatch, cache) as hub:
        yield hub


@pytest.fixture
def restart(monkeypatch):
    """Forget what a new process would not know."""
    return lambda: monkeypatch.setattr("octavo.weights.hub._resolved", {})


@pytest.fixture
def folder(tiny_llama, tmp_path):
    """Of a model that embeds by its mean only because modules.json says so."""
    folder = shutil.copytree(tiny_llama, tmp_path / "model")
    tiny_media.byte_tokenizer().save_pretrained(folder)
    (folder / "chat_template.jinja").write_text("{{ messages[0].content }}!")
    (folder / "modules.json").write_text(json.dumps(MODULES))
    (folder / "1_Pooling").mkdir()
    (folder / "1_Pooling/config.json").write_text('{"pooling_mode": "mean"}')
    return folder


@pytest.fixture
def vector(make_llm):
    def embed(model=NAME, **options):
        llm = make_llm(model, **{"runner": "pooling", "skip_tokenizer_init": False} | options)
        return llm.embed(PROMPT, use_tqdm=False)[0].outputs.embedding

    return embed


def retrain(folder):
    weights = load_file(folder / "model.safetensors")
    save_file(
        {name: tensor * 1.5 for name, tensor in weights.items()}, folder / "model.safetensors"
    )


def test_one_listing_and_no_request_for_a_file_that_is_absent(hub, folder, vector):
    commit = hub.push(NAME, folder)
    assert vector() == vector(folder)
    listing, *downloads = hub.requests
    assert listing.startswith("/api/")
    assert all((folder / each.partition(f"{commit}/")[2]).is_file() for each in downloads)
    hub.requests.clear()
    vector()
    assert hub.requests == [listing]


def test_every_rank_reads_the_commit_that_was_resolved_first(hub, folder, vector, threaded_ranks):
    first = hub.push(NAME, folder)
    expected = vector(folder, pipeline_parallel_size=2)
    retrain(folder)
    hub.after_listing = lambda: hub.push(NAME, folder)
    assert vector(pipeline_parallel_size=2) == expected
    assert vector() == vector(folder) != expected
    assert vector(revision=first) == expected
    with pytest.raises(ValueError, match="no revision 'v2'"):
        vector(revision="v2")


@pytest.mark.slow
def test_a_server_and_its_engines_process_read_one_commit(hub, folder, vector, tmp_path):
    commit, expected = hub.push(NAME, folder), vector(folder)
    retrain(folder)
    hub.after_listing = lambda: hub.push(NAME, folder)
    with Server(tmp_path / "log", NAME) as server:
        reply = server.client.embeddings.create(model=NAME, input=PROMPT["prompt_token_ids"])
    assert reply.data[0].embedding == expected
    assert all(commit in each for each in hub.requests[1:])


def test_other_processes_are_given_commits(hub, folder, tiny_llama):
    commits = [hub.push(NAME, folder), hub.push("acme/words", folder / "1_Pooling")]
    commits.append(hub.push("acme/draft", tiny_llama))
    given = {
        "model": NAME,
        "tokenizer": "acme/words",
        "speculative_config": {"model": "acme/draft"},
    }
    options = pinned(EngineOptions.from_keywords(**given))
    revisions = options.model.revision, options.frontend.tokenizer_revision
    assert [*revisions, options.drafting.speculation.revision] == commits


@pytest.mark.parametrize("way", ["down", "offline"])
def test_out_of_reach_it_is_right_or_names_the_file(
    hub, folder, vector, cache, restart, monkeypatch, way
):
    commit, expected = hub.push(NAME, folder), vector(folder)
    vector()
    hub.down = True
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", way == "offline")
    restart()
    hub.requests.clear()
    assert vector() == expected
    assert len(hub.requests) == (way == "down")
    snapshot = cache / "models--acme--model/snapshots" / commit
    for name in "modules.json", "1_Pooling/config.json", "chat_template.jinja", "model.safetensors":
        (snapshot / name).rename(snapshot / "aside")
        with pytest.raises(ValueError, match=rf"^{name} of {NAME} is not in the cache[^\n]*$"):
            vector()
        (snapshot / "aside").rename(snapshot / name)
    with pytest.raises(ValueError, match=r"^cannot get config.json .* of acme/other[^\n]*$"):
        vector("acme/other")


def test_a_cache_that_other_tools_filled(hub, folder, vector, restart):
    commit, expected = hub.push(NAME, folder), vector(folder)
    for name in "config.json", "model.safetensors":
        huggingface_hub.hf_hub_download(NAME, name)
    hub.down = True
    with pytest.raises(ValueError, match=r"cannot tell whether acme/model has modules\.json"):
        vector()
    hub.down = False
    huggingface_hub.snapshot_download(NAME)
    hub.down = True
    restart()
    assert vector() == vector(revision=commit) == expected


def test_a_listing_of_another_version_is_not_trusted(hub, folder, vector, cache, restart):
    commit = hub.push(NAME, folder)
    vector()
    listing = cache / f"models--acme--model/octavo/{commit}.json"
    listing.write_text('{"format_version": 2, "files": ["config.json", "model.safetensors"]}')
    hub.down = True
    restart()
    with pytest.raises(ValueError, match="cannot tell whether"):
        vector()
    hub.down = False
    assert vector(revision=commit) == vector(folder)


def test_a_gated_model_that_is_cached_needs_no_token(hub, folder, vector, restart, monkeypatch):
    hub.gated = "manual"
    (folder / "tokenizer.model").write_bytes(b"Beside tokenizer.json, nothing reads this.")
    hub.push(NAME, folder)
    expected = vector(folder)
    with pytest.raises(ValueError, match=r"config\.json of acme/model .*hf auth login"):
        vector()
    monkeypatch.setenv("HF_TOKEN", "hf_test")
    huggingface_hub.snapshot_download(NAME, ignore_patterns="*.model")
    monkeypatch.delenv("HF_TOKEN")
    retrain(folder)
    for _ in range(2):
        restart()
        assert vector() == expected
        hub.push(NAME, folder)


def test_an_adapter_is_loaded_anew_from_its_newest_commit(hub, tiny_llama, tmp_path, make_llm):
    base = transformers.AutoModelForCausalLM.from_pretrained(tiny_llama)
    llm = make_llm(download_dir=tmp_path / "downloads", **LORA)
    models = []
    for number in 1, 2:
        models.append(save_adapter(tmp_path / "adapter", base, seed=number)[0])
        commit = hub.push("acme/tuned", tmp_path / "adapter")
        assert llm.adapters.find("acme/tuned").revision == commit
        assert error_with(llm, models[-1], LoRARequest("tuned", number, "acme/tuned")) < 2e-3
    hub.requests.clear()
    assert error_with(llm, models[0], LoRARequest("tuned", 1, "acme/tuned")) < 2e-3
    assert not hub.requests
    assert (tmp_path / "downloads/models--acme--tuned").is_dir()


def test_a_cache_that_cannot_be_written_is_named(hub, folder, vector, cache):
    hub.push(NAME, folder)
    with tiny.full_disk(), pytest.raises(ValueError) as caught:
        vector()
    assert caught.match(rf"^\S+ of {NAME} .* {cache} cannot be written \(File too large\)[^\n]*$")
