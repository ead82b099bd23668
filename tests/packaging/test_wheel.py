"""A built wheel, installed with the example outside the checkout. `make check-wheel` runs these."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig
import zipfile
from pathlib import Path

import pytest
import torch
import transformers

from tests import tiny

WHEEL = os.environ.get("OCTAVO_WHEEL")
pytestmark = pytest.mark.skipif(not WHEEL, reason="`make check-wheel` builds a wheel for these")


@pytest.fixture(scope="module")
def installed(tmp_path_factory):
    """Runs a program of a new environment, which borrows only the dependencies from this one."""
    home = tmp_path_factory.mktemp("installed")

    def run(program, *arguments):
        command = [home / "bin" / program, *arguments]
        return subprocess.check_output(command, cwd=home, text=True)

    subprocess.run([sys.executable, "-m", "venv", "--without-pip", home], check=True)
    packages = Path(sysconfig.get_path("purelib", vars={"base": home}))
    (packages / "borrowed.pth").write_text(str(Path(torch.__file__).parents[1]))
    example = shutil.copytree(Path(__file__).parents[2] / "examples/paged_decode", home / "example")
    options = "--no-index", "--no-deps", "--no-build-isolation", "--ignore-installed"
    run("python", "-m", "pip", "install", *options, Path(WHEEL).resolve(), example)
    places = run("python", "-c", "from octavo import _C, ops; print(_C.__file__, ops.__file__)")
    assert all(Path(place).is_relative_to(packages) for place in places.split())
    return run


def test_the_example_decodes_as_transformers_does(installed):
    prompts = ["The capital of France is", "Count: one, two, three, four, five, six, seven, eight,"]
    answers = installed("paged-decode", "--model", tiny.SMOL, "--tokens", "16", *prompts)
    tokenizer = transformers.AutoTokenizer.from_pretrained(tiny.SMOL)
    model = transformers.AutoModelForCausalLM.from_pretrained(tiny.SMOL, dtype=torch.float32)
    for prompt, answer in zip(prompts, answers.splitlines(), strict=True):
        ids = tokenizer(prompt, return_tensors="pt").input_ids
        expected = model.generate(ids, max_new_tokens=16, do_sample=False, eos_token_id=None)
        assert json.loads(answer) == tokenizer.decode(expected[0, ids.shape[1] :])


def test_the_command_answers(installed):
    arguments = "--model", tiny.SMOL, "--max-tokens", "4", "--raw", "The capital of France is"
    assert "Paris" in installed("octavo", "generate", *arguments)


def test_it_has_the_built_in_chat_templates():
    source = Path(__file__).parents[2] / "python"
    templates = {str(path.relative_to(source)) for path in source.rglob("*.jinja")}
    with zipfile.ZipFile(WHEEL) as wheel:
        assert templates and templates <= set(wheel.namelist())


def test_the_kernels_are_right_and_share_torchs_threads(installed):
    report = installed("octavo", "doctor", "--device", "cpu")
    assert "No problems found" in report and "OpenMP" not in report
