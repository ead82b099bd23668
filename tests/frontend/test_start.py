"""What a second start of a model imports, and that it answers as the first did."""

import gc
import json
import subprocess
import sys

import pytest
from transformers import LlamaConfig

from octavo.core.system.imports import importing
from tests import tiny, tiny_media, tiny_vision

ANSWERS = """
from octavo import LLM, SamplingParams, StructuredOutputsParams
with LLM(model, rope_scaling={"rope_type": "linear", "factor": 2.0}) as llm:
    greedy = dict(temperature=0, max_tokens=5)
    choice = StructuredOutputsParams(choice=["yes", "no"])
    outputs = [
        *llm.generate("Hé!", SamplingParams(**greedy)),
        *llm.generate("Hé!", SamplingParams(**greedy, structured_outputs=choice)),
        *llm.chat([{"role": "user", "content": "Hé!"}], SamplingParams(**greedy)),
    ]
answers = [[o.prompt_token_ids, list(o.outputs[0].token_ids), o.outputs[0].text] for o in outputs]
"""


def save_llama(tmp_path):
    tokenizer = tiny_media.byte_tokenizer()
    tokenizer.chat_template = "{{ bos_token }}{% for m in messages %}[{{ m.content }}]{% endfor %}"
    tokenizer.save_pretrained(tmp_path)
    tiny.save_model(tmp_path, LlamaConfig(**tiny.LLAMA | {"vocab_size": len(tokenizer)}))


@pytest.mark.parametrize(
    "name",
    ["llama", *(pytest.param(n, marks=pytest.mark.extended) for n in ("qwen3_5", "gemma3"))],
)
def test_a_second_start_needs_no_transformers(name, tmp_path):
    """Nor does one of a model that takes images, until it is sent one."""
    save_llama(tmp_path) if name == "llama" else tiny_vision.save(tmp_path, name)
    first = {"model": str(tmp_path)}
    exec(ANSWERS, first)
    report = "import json, sys, octavo.server.app; print(json.dumps([answers, list(sys.modules)]))"
    code = f"model = {str(tmp_path)!r}\n{ANSWERS}\n{report}"
    answers, modules = json.loads(subprocess.check_output([sys.executable, "-c", code]))
    assert answers == first["answers"]
    assert not {"transformers", "sympy", "torch._dynamo", "huggingface_hub.hf_api"} & set(modules)


@pytest.mark.parametrize("enabled", [True, False])
def test_importing_leaves_the_collector_as_it_was(enabled, monkeypatch):
    frozen = gc.get_freeze_count()
    (gc.enable if enabled else gc.disable)()
    try:
        with pytest.raises(ImportError), importing():
            monkeypatch.setitem(sys.modules, "a_new_module", sys)
            raise ImportError
        assert gc.isenabled() == enabled
        assert gc.get_freeze_count() > frozen / 2 > 0
    finally:
        gc.enable()
