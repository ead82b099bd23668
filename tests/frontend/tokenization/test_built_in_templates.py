"""The templates of DeepSeek-V3.2 and V4, whose checkpoints have none."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoConfig

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.frontend.inputs.chat import Chat
from octavo.frontend.parsers import formats
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import THINK
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests.frontend.parsers.families import byte_tokenizer, parse
from tests.frontend.tokenization import deepseek_prompts
from tests.frontend.tokenization.deepseek_prompts import FAMILIES, TOOLS, conversation, digest

END = "<｜end▁of▁sentence｜>"
TOKENS = ["<｜begin▁of▁sentence｜>", END, "<｜User｜>", "<｜Assistant｜>", "｜DSML｜"]
ASK = {"role": "user", "content": "Hi"}


def load(folder, model_type, template=None, mode="auto"):
    AutoConfig.for_model(model_type).save_pretrained(folder)
    hf = byte_tokenizer([*TOKENS, "<think>", "</think>"])
    hf.chat_template = template
    hf.save_pretrained(folder)
    return Tokenizer.load(ModelOptions(str(folder)), FrontendOptions(tokenizer_mode=mode))


@pytest.fixture(scope="module", params=FAMILIES)
def family(request):
    return request.param


@pytest.fixture(scope="module")
def chat(family, tmp_path_factory):
    tokenizer = load(tmp_path_factory.mktemp(family), family)
    return Chat(SimpleNamespace(tokenizer=tokenizer, placeholder=None))


def test_prompts_are_those_that_vllm_builds(family, chat):
    recorded = json.loads(deepseek_prompts.RECORD.read_text())[family].split()
    assert len(set(recorded)) > 90
    for seed, expected in enumerate(recorded):
        messages, tools, variables = conversation(family, seed)
        prompt = chat.prompt(messages, tools=tools, chat_template_kwargs=variables)["prompt"]
        assert digest(prompt) == expected, f"conversation {seed} differs:\n{prompt}"


def test_a_reply_with_reasoning_and_calls_reads_back(family, chat):
    template = chat.template(with_tools=True)
    assert template.tool_format() == getattr(formats, family.upper())
    assert template.reasoning_format() == chat.template(False).reasoning_format() == THINK

    options = {"tools": TOOLS, "chat_template_kwargs": {"reasoning_effort": "low"}}
    made = [("edit", {"code": " 1\n"}), ("now", {})]
    calls = [{"function": {"name": name, "arguments": arguments}} for name, arguments in made]
    turn = {"role": "assistant", "content": "So.", "reasoning": "Hm.", "tool_calls": calls}
    prompt = chat.prompt([ASK], **options)["prompt"]
    whole = chat.prompt([ASK, turn], add_generation_prompt=False, **options)["prompt"]
    schemas = {tool["function"]["name"]: tool["function"]["parameters"] for tool in TOOLS}
    syntax = ReplySyntax(THINK, THINK.place_after(prompt), template.tool_format(), schemas)
    why, said, found = parse(syntax, [whole.removeprefix(prompt).removesuffix(END)])
    assert (why, said.strip()) == ("Hm.", "So.")
    assert [(name, json.loads(arguments)) for name, arguments in found] == made


def test_a_developer_is_the_system_and_an_answer_can_be_continued(chat):
    messages = [{"role": "developer", "content": "Be brief."}, ASK]
    messages.append({"role": "assistant", "content": "Well,"})
    off = {"reasoning_effort": "none"}
    prompt = chat.prompt(messages, continue_final_message=True, chat_template_kwargs=off)["prompt"]
    assert prompt == "<｜begin▁of▁sentence｜>Be brief.<｜User｜>Hi<｜Assistant｜></think>Well,"


@pytest.mark.parametrize(
    ("model_type", "own", "mode", "expected"),
    [
        ("deepseek_v32", "{{ 'own' }}", "auto", "'own'"),
        ("deepseek_v32", "{{ 'own' }}", "deepseek_v32", "DeepSeek-V3.2"),
        ("llama", None, "deepseek_v4", "DeepSeek-V4"),
        ("deepseek_v4", None, "hf", None),
        ("deepseek_v3", None, "auto", None),
    ],
)
def test_a_checkpoints_own_template_stays_unless_a_mode_is_named(
    model_type, own, mode, expected, tmp_path
):
    template = load(tmp_path, model_type, own, mode).hf.chat_template
    assert template is None if expected is None else expected in template
