"""A config that answers from the cache, against the one that transformers makes."""

import copy
import json
import math

import pytest
import torch
from transformers import AutoConfig, LlamaConfig

from octavo.core.options import ModelOptions
from octavo.models import registry
from octavo.models.build import build_model
from octavo.models.config import derived, hf
from octavo.models.config.recorded import RecordedConfig, derive, original
from octavo.models.config.rope import rotary_of
from octavo.weights.repository import LoadError, Repository
from tests import tiny, tiny_hybrids
from tests.models import test_experts, test_families

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
TOWER = {"vision_config": {"out_hidden_size": tiny.LLAMA["hidden_size"]}}
CONFIGS = test_families.FAMILIES | test_experts.FAMILIES | tiny_hybrids.FAMILIES
CONFIGS |= {
    "llama yarn": tiny.LLAMA | {"rope_scaling": YARN},
    "gemma3": {"text_config": test_families.GEMMA3, "mm_tokens_per_image": 49},
    "qwen3_5": TOWER | {"text_config": tiny_hybrids.QWEN3_5},
    "qwen3_5_moe": TOWER | {"text_config": tiny_hybrids.FAMILIES["qwen3_5_moe_text"]},
    "bert": test_families.UNGROUPED,
    **{name: {} for name in ("llava", "idefics3", "bart", "whisper")},
}


@pytest.fixture(autouse=True)
def loads(monkeypatch, tmp_path):
    """The times that transformers is asked, in a process that is taken not to have imported it."""
    monkeypatch.setenv("OCTAVO_CACHE_DIR", str(tmp_path / "cache"))
    monkeypatch.setattr(hf, "may_be_customised", lambda: False)
    made, load = [], hf._with_transformers
    monkeypatch.setattr(hf, "_with_transformers", lambda *args: made.append(args) or load(*args))
    return made


@pytest.fixture
def read(tmp_path):
    LlamaConfig(**tiny.LLAMA).save_pretrained(tmp_path)
    return lambda **options: hf.read_config(Repository(ModelOptions(str(tmp_path), **options)))


def described(model):
    kinds = int | float | str | tuple | list | dict
    return [
        (name, type(module), {k: repr(v) for k, v in vars(module).items() if isinstance(v, kinds)})
        for name, module in model.named_modules()
    ]


@pytest.mark.parametrize("name", CONFIGS)
def test_a_family_is_built_alike_without_transformers(name, tmp_path, read, loads):
    AutoConfig.for_model(name.split()[0], **copy.deepcopy(CONFIGS[name])).save_pretrained(tmp_path)
    options = ModelOptions(str(tmp_path))
    expected = build_model(original(read()), options)
    build_model(read(), options)
    loads.clear()
    model = build_model(read(), options)
    assert not loads
    assert described(model) == described(expected)
    assert getattr(model, "architecture", None) == getattr(expected, "architecture", None)


def test_a_config_that_is_asked_nothing_is_kept_too(read, loads):
    """As that of a tokenizer which has a folder of its own."""
    read()
    read()
    assert len(loads) == 1


def test_values_keep_their_types(read, loads):
    value = {1: (0.1, math.inf, -0.0), "a": [None, True, 1, 1.0, "list", torch.float16, (), {}]}
    for _ in range(2):
        config = read()
        assert repr(derive(config, "a question", lambda _: value)) == repr(value)
        assert not hasattr(config, "text_config")
        assert config.get_text_config() is config
    assert len(loads) == 1


def test_scaled_frequencies_are_kept(read, loads):
    expected = rotary_of(original(read(rope_scaling=YARN)), None)
    assert expected != rotary_of(read(), None)
    loads.clear()
    assert [rotary_of(read(rope_scaling=YARN), None) for _ in range(2)] == [expected] * 2
    assert len(loads) == 1


def test_what_the_record_lacks_comes_from_the_file_as_it_was(read, loads, tmp_path):
    assert read().hidden_size == tiny.LLAMA["hidden_size"]
    config = read()
    (tmp_path / "config.json").unlink()
    assert len(loads) == 1
    assert config.to_dict()["vocab_size"] == config.vocab_size == tiny.VOCABULARY
    assert type(copy.deepcopy(config)) is type(copy.copy(config)) is LlamaConfig


def test_a_change_to_one_config_reaches_no_other(read):
    assert read().vocab_size == tiny.VOCABULARY
    config = read()
    config.vocab_size, config.hidden_act = config.vocab_size + 1, "relu"
    assert (config.vocab_size, config.hidden_act) == (tiny.VOCABULARY + 1, "relu")
    assert (read().vocab_size, read().hidden_act) == (tiny.VOCABULARY, "silu")


def test_any_change_in_the_inputs_is_a_miss(read, loads, tmp_path, monkeypatch):
    assert read().vocab_size == 211
    assert read(hf_overrides={"vocab_size": 7}).vocab_size == 7
    path = tmp_path / "config.json"
    path.write_text(path.read_text().replace("211", "212"))
    assert read().vocab_size == read().vocab_size == 212
    assert len(loads) == 3
    monkeypatch.setattr(derived, "_release", lambda name: ("99", 0))
    assert read().vocab_size == read().vocab_size == 212 and len(loads) == 4
    monkeypatch.setattr(derived, "_CODE", "other code")
    assert read().vocab_size == read().vocab_size == 212 and len(loads) == 5
    monkeypatch.setattr(derived, "_release", lambda name: None)  # A checkout.
    assert type(read()) is LlamaConfig


def test_a_refusal_is_repeated(read):
    for _ in range(2):
        with pytest.raises(LoadError, match="has no vocab_sise"):
            read(hf_overrides={"vocab_sise": 7})


def test_a_damaged_entry_is_a_miss(read, tmp_path):
    assert read().vocab_size == 211
    (entry,) = (tmp_path / "cache/configs").iterdir()
    whole = entry.read_bytes()
    flipped = [whole[:i] + bytes([whole[i] ^ 1]) + whole[i + 1 :] for i in range(len(whole))]
    for damaged in [*flipped, b"", whole[:-1], b"\xff" + whole, b"[]", b'{"vocab_size": 7}']:
        entry.write_bytes(damaged)
        assert read().vocab_size == 211
        assert entry.read_bytes() == whole


def test_the_cache_is_bounded(read, tmp_path, monkeypatch):
    monkeypatch.setattr(hf, "_KEPT_CONFIGS", 3)
    for size in range(1, 7):
        assert read(hf_overrides={"vocab_size": size}).vocab_size == size
    assert len(list((tmp_path / "cache/configs").iterdir())) == 3


def test_a_class_that_the_program_registers_is_used_and_not_recorded(read, monkeypatch, tmp_path):
    class Own(LlamaConfig):
        hidden_act = "relu"

    assert isinstance(read(), RecordedConfig) and read().hidden_act == "silu"
    monkeypatch.setattr(hf, "may_be_customised", derived.may_be_customised)
    monkeypatch.setattr(AutoConfig, "for_model", lambda model_type, **values: Own(**values))
    assert type(read()) is Own


def test_another_packages_family_gets_a_transformers_config(read, tmp_path, monkeypatch):
    given, llama = [], registry._built_in(["LlamaForCausalLM"])["LlamaForCausalLM"]
    own = {"Own": lambda config, length: given.append(config) or llama(config, length)}
    monkeypatch.setattr(registry, "_registered", own)
    values = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(values | {"architectures": ["Own"]}))
    for _ in range(2):
        build_model(read(), ModelOptions(str(tmp_path)))
    assert list(map(type, given)) == [LlamaConfig] * 2
