"""Finding the family of an architecture, among Octavo's and those of other packages."""

import random
import shutil
import sys

import pytest
from transformers import AutoConfig

from octavo import ModelRegistry
from octavo.models import families, registry
from tests import tiny
from tests.models.test_families import CHUNKED, LLAMA

ACME = """
from octavo.models.architecture import Names, biases
from octavo.models.decoder import Decoder
from octavo.models.llama import like_llama


def acme(config, max_length):
    return Decoder(like_llama(config, max_length, **biases(False, False)), Names())


ARCHITECTURES = {"AcmeForCausalLM": acme}
"""


@pytest.fixture
def family_folder(tmp_path, monkeypatch):
    """A copy of Octavo's own, to add files to."""
    folder = shutil.copytree(registry._FAMILY_FOLDER, tmp_path / "families")
    monkeypatch.setattr(registry, "_FAMILY_FOLDER", folder)
    monkeypatch.setattr(families, "__path__", [str(folder)])
    yield folder
    sys.modules.pop("octavo.models.families.acme", None)


@pytest.mark.parametrize("way", ["file", "call", "entry point"])
def test_adding_a_family(way, tmp_path, family_folder, make_llm, monkeypatch):
    model = tiny.save_model(tmp_path / "model", AutoConfig.for_model("llama", **LLAMA))
    options = {"hf_overrides": {"architectures": ["AcmeForCausalLM"]}, "model_impl": "octavo"}
    with pytest.raises(ValueError, match="architecture 'AcmeForCausalLM' is not implemented"):
        make_llm(tmp_path / "model", **options)

    ((family_folder if way == "file" else tmp_path) / "acme.py").write_text(ACME)
    monkeypatch.setattr(registry, "_registered", {})
    monkeypatch.delitem(sys.modules, "acme", raising=False)
    if way == "call":
        ModelRegistry.register_model("AcmeForCausalLM", "acme:acme")
    elif way == "entry point":
        (info := tmp_path / "acme-1.dist-info").mkdir()
        (info / "METADATA").write_text("Name: acme\nVersion: 1\n")
        (info / "entry_points.txt").write_text("[octavo.models]\nAcmeForCausalLM = acme:acme\n")
    monkeypatch.syspath_prepend(tmp_path)
    assert "AcmeForCausalLM" in ModelRegistry.get_supported_archs()
    llm = make_llm(tmp_path / "model", **options, **CHUNKED)
    tiny.assert_matches_transformers(llm, model, tiny.random_prompt(random.Random(0), 30))


def test_the_search_finds_every_declared_architecture():
    for name, family in registry._built_in().items():
        assert registry._built_in([name])[name] is family


def test_any_quotes_will_do_and_a_file_may_hold_only_helpers(family_folder):
    (family_folder / "shared_parts.py").write_text("WIDTH = 1")
    (family_folder / "quoted.py").write_text("ARCHITECTURES = {'QuotedForCausalLM': print}")
    assert registry._built_in(["QuotedForCausalLM"]) == {"QuotedForCausalLM": print}
    assert "QuotedForCausalLM" in registry.ModelRegistry.get_supported_archs()


def test_only_the_file_of_the_architecture_is_imported(family_folder):
    (family_folder / "acme.py").write_text("raise ImportError")
    assert list(registry._built_in(["GptOssForCausalLM"])) == ["GptOssForCausalLM"]
