"""Each family's template writes a turn, and the parser must read it back.

To run these over real templates too, name a folder of them in OCTAVO_TEST_TEMPLATES. Their files
are known by the names that they have in llama.cpp's `models/templates`.
"""

import json
import os
import re
from functools import cache
from pathlib import Path

import pytest
from transformers.cli.serving.utils import _RESPONSE_TEMPLATE_FALLBACKS
from transformers.utils.chat_parsing import parse_response

from octavo.frontend.generation_config import end_tokens
from octavo.frontend.parsers import formats, reasoning
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.reasoning import THINK, Place
from tests.frontend.parsers.families import END, FAMILIES, Family, chat_with, parse, tokens_in

REAL = {
    "Qwen-Qwen3-0.6B|Qwen-QwQ-32B|Bielik.*|HuggingFaceTB-SmolLM3.*": (formats.HERMES, THINK),
    "Qwen-Qwen2.5.*|NousResearch.*|MiMo-VL|ibm-granite-granite-4.*": (formats.HERMES, None),
    "Qwen3.5.*|NVIDIA-Nemotron-3.*|StepFun3.5.*|LFM3": (formats.QWEN_XML, THINK),
    "Qwen3-Coder": (formats.QWEN_XML, None),
    "ByteDance-Seed.*": (formats.SEED, reasoning.SEED_THINK),
    "google-gemma-4.*": (formats.GEMMA4, reasoning.GEMMA_THOUGHT),
    "openai-gpt-oss.*|llm-jp-.*": (formats.HARMONY, reasoning.HARMONY_CHANNELS),
    "GLM-4.6|inclusionai-ling.*|poolside-Laguna-XS.*": (formats.GLM45, THINK),
    "GLM-4.7.*|GLM-5.*|Spark2.5|poolside-Laguna-S.*": (formats.GLM47, THINK),
    "moonshotai-Kimi-K2|Kimi-K2-Instruct": (formats.KIMI, None),
    "Kimi-K2-Thinking": (formats.KIMI, THINK),
    "deepseek-ai-DeepSeek-R1.*": (formats.DEEPSEEK_V3, THINK),
    "deepseek-ai-DeepSeek-V3.1": (formats.DEEPSEEK_V31, THINK),
    "deepseek-ai-DeepSeek-V3.2": (formats.DEEPSEEK_V32, THINK),
    "deepseek-ai-DeepSeek-V4.*": (formats.DEEPSEEK_V4, THINK),
    "MiniMax-M1": (formats.MINIMAX_M1, None),
    "MiniMax-M2": (formats.MINIMAX_M2, THINK),
    "mistralai-Mistral-Nemo.*": (formats.MISTRAL, None),
    "Mistral-Small-3.2.*|unsloth-mistral-Devstral.*": (formats.MISTRAL_V11, None),
    "mistralai-Ministral-3.*": (formats.MISTRAL_V11, reasoning.MISTRAL_THINK),
    "LFM2-8B.*": (formats.LFM2, None),
    "LFM2.5.*": (formats.LFM2, THINK),
    "muse-.*": (formats.MUSE, reasoning.MUSE_CHANNELS),
    "meta-llama.*": (formats.LLAMA, None),
    "ibm-granite-granite-3.3.*": (formats.GRANITE, THINK),
}


def real_families():
    folder = os.environ.get("OCTAVO_TEST_TEMPLATES")
    for path in sorted(Path(folder).glob("*.jinja")) if folder else ():
        for pattern, expected in REAL.items():
            if re.fullmatch(pattern, path.stem):
                source = path.read_text()
                yield path.stem, Family(*expected, source, " ".join(tokens_in(source)))


ALL = FAMILIES | dict(real_families())
each_family = pytest.mark.parametrize("name", ALL)

ARGUMENTS = {
    "code": '  if a < b:\n    print("é\\n", [1])\n',
    "count": 3,
    "digits": "42",
    "exact": False,
    "ratio": -0.5,
    "rows": [{"a": "x", "b": [1, None]}, {}],
}
TYPES = {str: "string", int: "integer", bool: "boolean", float: "number", list: "array"}
PROPERTIES = {key: {"type": TYPES[type(v)], "description": "."} for key, v in ARGUMENTS.items()}
PROPERTIES["rows"]["items"] = {"type": "object"}
SCHEMAS = {"edit": {"type": "object", "properties": PROPERTIES}, "now": {"properties": {}}}
TOOLS = [
    {"type": "function", "function": {"name": name, "description": ".", "parameters": schema}}
    for name, schema in SCHEMAS.items()
]
ASK = {"role": "user", "content": "QUERY"}
ON = {"enable_thinking": True, "thinking": True}


@cache
def chat_of(name):
    return chat_with(ALL[name].template, ALL[name].tokens.split())


def render(name, messages, variables=ON, **options):
    prompt = chat_of(name).prompt(messages, tools=TOOLS, chat_template_kwargs=variables, **options)
    return prompt["prompt"]


def calling(*calls, first=0, content="", **fields):
    """A turn as a client sends it back, and the results."""
    made = [
        {"id": f"call_{i}", "function": {"name": name, "arguments": json.dumps(arguments)}}
        for i, (name, arguments) in enumerate(calls, first)
    ]
    results = [
        {"role": "tool", "tool_call_id": c["id"], "content": f"R{c['id'][-1]}!"} for c in made
    ]
    return [{"role": "assistant", "content": content, "tool_calls": made, **fields}, *results]


def reply_to(name, turn):
    """The prompt, and the text that the model would have to write for this turn."""
    plain = {"role": "assistant", "content": "SAID"}
    end_of_turn = render(name, [ASK, plain], add_generation_prompt=False).rpartition("SAID")[2]
    for variables in ON, {}:
        prompt = render(name, [ASK], variables)
        whole = render(name, [ASK, turn], variables, add_generation_prompt=False)
        if whole.startswith(prompt):
            break
    else:  # The template writes an earlier turn with less than it opens a new one.
        prompt = prompt.rstrip().removesuffix("</think>").rstrip().removesuffix("<think>")
    reply = whole[whole.index("QUERY") :].removeprefix(prompt[prompt.index("QUERY") :]).rstrip()
    for end in end_of_turn.strip(), END, "<|tool_response>", "<|eom_id|>":
        reply = reply.partition(end or END)[0].rstrip()
    return prompt, reply


def read(name, prompt, reply):
    form = ALL[name].reasoning
    place = form.place_after(prompt) if form else Place.ANSWER
    syntax = ReplySyntax(form, place, ALL[name].tools, SCHEMAS)
    why, content, calls = parse(syntax, [reply])
    assert parse(syntax, [*reply, ""]) == (why, content, calls)
    return why, content.strip(), [(name, json.loads(text)) for name, text in calls]


@each_family
def test_the_formats_are_recognised(name):
    template = chat_of(name).template(with_tools=True)
    assert template.tool_format() == ALL[name].tools
    assert template.tool_format(ALL[name].tools.names[-1]) == ALL[name].tools
    assert template.reasoning_format() == ALL[name].reasoning or "granite-3" in name
    assert chat_of(name).template(with_tools=False).reasoning_format() == ALL[name].reasoning


@each_family
def test_a_turn_with_calls_reads_back(name):
    calls = [("edit", ARGUMENTS), ("now", {})]
    if name.startswith("LFM2.5"):  # Their templates escape nothing, so some strings cannot be read.
        calls[0] = "edit", ARGUMENTS | {"code": '  it\'s "é"!\n'}
    calls = calls if chat_of(name).template(True).dialect.parallel_calls else calls[:1]
    prompt, reply = reply_to(name, calling(*calls, reasoning="WHY")[0])
    assert read(name, prompt, reply) == ("WHY" * ("WHY" in reply), "", calls)


@each_family
def test_an_answer_reads_back(name):
    prompt, reply = reply_to(name, {"role": "assistant", "content": "SAID", "reasoning": "WHY"})
    assert read(name, prompt, reply) == ("WHY" * ("WHY" in reply), "SAID", [])


@each_family
def test_a_tool_loop_renders_in_order(name):
    first = calling(("edit", {"code": "A0!"}), ("edit", {"code": "A1!"}), reasoning="WHY")
    second = calling(("edit", {"code": "A2!"}), first=2, content="SAID", reasoning="THEN")
    messages = [{"role": "system", "content": "SYS"}, ASK, *first, *second]
    prompt = render(name, messages)
    for order in "QUERY A0! R0! A2! R2!", "A0! A1! R1! A2!", "R0! R1!":
        places = [prompt.index(word) for word in order.split()]
        assert places == sorted(places) and all(prompt.count(word) == 1 for word in order.split())
    assert "SYS" in prompt and '\\"A0!' not in prompt and "{'code'" not in prompt
    if chat_of(name).template(True).dialect.reasoning:
        assert prompt.index("R1!") < prompt.index("THEN") < prompt.index("A2!")
    # Text beside the calls must not change how the next reply is opened.
    silent = render(name, [*messages[:-2], second[0] | {"content": ""}, second[1]])
    assert prompt.partition("R2!")[2] == silent.partition("R2!")[2]
    answered = [*messages, {"role": "assistant", "content": "DONE"}, ASK | {"content": "MORE"}]
    assert re.search("(?s)R2!.*DONE.*MORE", render(name, answered))


@pytest.mark.parametrize(
    "name", [name for name in ALL if re.fullmatch("(.*ai-)?[Kk]imi(-K2)?", name)]
)
def test_kimis_calls_and_results_have_its_own_ids(name):
    messages = [ASK, *calling(("now", {}), ("edit", {})), *calling(("now", {}), first=2)]
    ids = re.findall(r"functions\.\w+:\d", render(name, messages))
    third = "functions.now:2" if name == "kimi" else "functions.now:0"
    assert ids == ["functions.now:0", "functions.edit:1"] * 2 + [third] * 2


@pytest.mark.parametrize(
    ("name", "model_type"), [("qwen3", "qwen3"), ("qwen3.5", "qwen3_5"), ("gemma4", "gemma4")]
)
def test_transformers_reads_the_same(name, model_type):
    arguments = ARGUMENTS | {"code": "It strips\n  the space around a value."}
    turn = calling(("edit", arguments), ("now", {}), content="SAID", reasoning="WHY")[0]
    prompt, reply = reply_to(name, turn)
    (spec,) = (spec for types, spec in _RESPONSE_TEMPLATE_FALLBACKS.items() if model_type in types)
    theirs = parse_response(
        reply, spec | {"start_anchor": "[assistant]"}, prefix=prompt, tools=TOOLS
    )
    calls = [(c["function"]["name"], c["function"]["arguments"]) for c in theirs["tool_calls"]]
    assert read(name, prompt, reply) == (theirs["reasoning_content"], theirs["content"], calls)


@pytest.mark.parametrize(
    "name", [name for name in ALL if re.search("gpt-oss|muse(?!-spark)", name)]
)
@pytest.mark.parametrize(
    ("effort", "level"), [("none", "low"), ("minimal", "low"), ("high", "high")]
)
def test_an_effort_becomes_a_level_that_the_model_knows(name, effort, level):
    prompt = render(name, [ASK], {"reasoning_effort": effort})
    assert re.search(f"(Reasoning|[Ss]trength): {level}", prompt)
    thought_nothing = re.search(
        r"(analysis|self)<\|message\|><\|e..\|><\|start\|>assistant$", prompt
    )
    assert bool(thought_nothing) == (effort == "none")


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("gpt-oss", {"<|call|>", "<|return|>"}),
        ("muse", {"<|eot|>"}),
        ("gemma4", {"<|tool_response>"}),
        ("glm4.7", {"<|observation|>"}),
        ("qwen3", set()),
    ],
)
def test_the_tokens_that_end_a_reply(name, expected):
    assert end_tokens(set(ALL[name].tokens.split())) == expected


def test_a_distilled_model_without_deepseeks_tokens_is_taught_another_format():
    template = chat_with(FAMILIES["deepseek3"].template, []).template(with_tools=True)
    assert template.tool_format() == formats.HERMES and template.dialect.calls == "text"


def test_text_that_a_template_cannot_put_before_calls_joins_the_reasoning():
    prompt = render("gpt-oss", [ASK, *calling(("now", {}), content="SAID", reasoning="WHY")])
    assert "analysis<|message|>WHY\nSAID<|end|>" in prompt
