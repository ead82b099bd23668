"""Small templates, each with the habits of a family's real one."""

import json
from types import SimpleNamespace

import pytest
from transformers import AutoTokenizer

from octavo import SamplingParams
from octavo.frontend.inputs.chat import Chat
from octavo.frontend.parsers import formats
from octavo.frontend.parsers.reasoning import THINK
from octavo.frontend.tokenization.tokenizer import Tokenizer
from tests import tiny


def template(turn, before="", opening=""):
    """`turn` writes the message `m`."""
    loop = "{% for m in messages %}" + turn + "{% endfor %}"
    return before + loop + "{% if add_generation_prompt %}[assistant]" + opening + "{% endif %}"


def refuse(condition):
    return "{% if " + condition + " %}{{ raise_exception('no') }}{% endif %}"


def each_call(text):
    return "{% for c in m.tool_calls %}{% set f = c.function %}" + text + "{% endfor %}"


TURN = "[{{ m.role }}]{{ m.content }}"
TOOLS = "{% if tools %}{{ tools | tojson }}{% endif %}"
CALLS = each_call("<tool_call>{{ f.name }}{{ f.arguments | tojson }}</tool_call>")
OBJECTS = each_call("<tool_call>{{ f | tojson }}</tool_call>")
RESULT = "{% if m.role == 'tool' %}[result]{{ m.content }}{% else %}" + TURN + "{% endif %}"
ANSWER_ONLY = "[{{ m.role }}]{{ m.content.split('</think>')[-1] }}"
FENCED = each_call("{{ c.type + ' ' + f.name + '```' + f.arguments + '```' }}")

TEMPLATES = {
    "plain": template(TURN),
    "qwen": template(TURN + CALLS, TOOLS),
    "phi": template(TURN + "{% if m.tools %}{{ '<tools>' + m.tools + '</tools>' }}{% endif %}"),
    "gemma": template(refuse("m.role != ['user', 'assistant'][loop.index0 % 2]") + TURN),
    "silent about the system": template(
        "{% if m.role in ['user', 'assistant'] %}" + TURN + "{% endif %}"
    ),
    "first system only": template(refuse("m.role == 'system' and not loop.first") + TURN),
    "r1": template(
        "{% if m.content is none %}" + FENCED + "{% else %}" + ANSWER_ONLY + "{% endif %}",
        opening="<think>\n",
    ),
    "string arguments": template(RESULT + FENCED),
    "coder": template(
        TURN + each_call("{{ f.name }}{% for _, v in f.arguments | items %}{{ v }}{% endfor %}"),
        "{% for t in tools or [] %}{{ t.function.name + t.function.description }}"
        "{{ t.function.parameters.properties | list }}{% endfor %}",
    ),
    "llama": template(refuse("m.tool_calls | length > 1") + TURN + CALLS, TOOLS),
    "mistral": template(
        each_call(refuse("c.id | length != 9"))
        + refuse("m.role == 'tool' and m.tool_call_id | length != 9")
        + refuse("m.role == 'user' and loop.index0 and loop.previtem.role == 'tool'")
        + refuse("m.content and m.tool_calls")
        + refuse("m.role == 'assistant' and not (m.content or m.tool_calls)")
        + "{% if m.role != 'system' or messages[-1].role == 'user' %}" + TURN + "{% endif %}"
        + CALLS,
        TOOLS,
    ),
    "parts": template("[{{ m.role }}]{% for part in m.content %}{{ part.text }}{% endfor %}"),
}  # fmt: skip


def says(role, content, **fields):
    return {"role": role, "content": content, **fields}


def calls(*arguments, content=None, **fields):
    """As the openai package sends them back, with their results."""
    made = [
        {"id": f"call_{i}", "function": {"name": f"NAME{i}", "arguments": each}}
        for i, each in enumerate(arguments)
    ]
    results = [says("tool", f"RESULT{i}", tool_call_id=c["id"]) for i, c in enumerate(made)]
    return [says("assistant", content, tool_calls=made, refusal=None, **fields), *results]


ASK, OSLO = says("user", "ASK"), '{"city": "OSLO"}'
CITY = {"type": "object", "properties": {"CITY": {"type": "string"}}}
WEATHER = {"name": "WEATHER", "description": "Today's.", "parameters": CITY}
FUNCTIONS = [{"type": "function", "function": each} for each in (WEATHER, {"name": "NOW"})]


@pytest.fixture(scope="module")
def tokenizer():
    return Tokenizer(AutoTokenizer.from_pretrained(tiny.SMOL))


@pytest.fixture(scope="module")
def chat(tokenizer):
    return Chat(SimpleNamespace(tokenizer=tokenizer, placeholder=None))


@pytest.fixture
def render(chat):
    def render(source, messages, tools=None, reasoning=None, **variables):
        options = {"tools": tools, "reasoning": reasoning, "chat_template_kwargs": variables}
        return chat.prompt(messages, chat_template=TEMPLATES.get(source, source), **options)[
            "prompt"
        ]

    return render


@pytest.mark.parametrize("tools", [None, FUNCTIONS], ids=["no tools", "tools"])
@pytest.mark.parametrize("name", TEMPLATES)
def test_every_word_reaches_the_prompt_once(render, name, tools):
    system, developer, more = says("system", "SYS"), says("developer", "DEV"), says("user", "MORE")
    for messages, words in [
        ([developer, ASK], "DEV ASK"),
        ([system, developer, ASK, ASK | more], "SYS DEV ASK MORE"),
        ([ASK, says("assistant", "SAID"), developer, more], "ASK SAID DEV MORE"),
        ([ASK, says("assistant", None), more], "ASK MORE"),
        ([system, ASK, *calls(OSLO)], "SYS ASK NAME0 OSLO RESULT0"),
        ([ASK, *calls(OSLO, "", content="Hm."), more], "NAME0 OSLO NAME1 RESULT0 RESULT1 MORE"),
        ([ASK, *calls('{"a": "CUT', '["LIST"]', r'{"a": "\ud800"}')], "CUT LIST ud800 RESULT2"),
    ]:
        prompt = render(name, messages, tools)
        expected = words.split() + (["WEATHER", "CITY", "NOW"] if tools else [])
        assert [word for word in expected if prompt.count(word) != 1] == [], prompt
        assert "developer" not in prompt and "None" not in prompt and "'OSLO'" not in prompt


def test_a_template_that_takes_it_all_renders_as_in_transformers(render, tokenizer):
    messages = [says("system", "S"), ASK, *calls(OSLO, OSLO, content="Hm."), says("system", "T")]
    theirs = [*messages[:2], *calls(*[json.loads(OSLO)] * 2, content="Hm."), messages[-1]]
    assert render("qwen", messages, FUNCTIONS) == tokenizer.hf.apply_chat_template(
        theirs,
        FUNCTIONS,
        chat_template=TEMPLATES["qwen"],
        tokenize=False,
        add_generation_prompt=True,
    )


def test_tools_go_where_phis_template_reads_them(render):
    listing = json.dumps([WEATHER, {"name": "NOW"}])
    assert f"<tools>{listing}</tools>[user]ASK" in render("phi", [ASK], FUNCTIONS)


def test_without_a_system_role_the_user_begins_with_its_words(render):
    assert render("gemma", [says("system", "SYS"), ASK]) == "[user]SYS\n\nASK[assistant]"


def test_a_later_system_message_stays_in_place_if_the_template_would_move_it_up(render):
    on_top = "{% for m in messages if m.role == 'system' %}{{ m.content }}{% endfor %}"
    source = template("{% if m.role != 'system' %}" + TURN + "{% endif %}", on_top)
    messages = [says("system", "SYS"), ASK, says("system", "LATER")]
    assert render(source, messages) == "SYS[user]ASK[user]LATER[assistant]"


def test_a_system_message_may_follow_a_result_where_no_user_may(render):
    source = template(
        refuse("m.role == 'system' and not loop.first")
        + refuse("m.role == 'user' and loop.index0 and loop.previtem.role == 'tool'")
        + (TURN + CALLS),
        TOOLS,
    )
    prompt = render(source, [ASK, *calls("{}"), says("system", "LATER")], FUNCTIONS)
    assert "[tool]" in prompt and prompt.endswith("[assistant] [user]LATER[assistant]")


def test_arguments_are_a_string_for_a_template_that_joins_them_to_one(render):
    expected = f"[user]ASK[assistant]function NAME0```{OSLO}```[result]RESULT0[assistant]"
    assert render("string arguments", [ASK, *calls(OSLO)]) == expected


@pytest.mark.parametrize("name", ["plain", "r1", "string arguments"])
def test_earlier_calls_are_in_the_format_that_we_teach(render, name):
    call = f'<tool_call>\n{{"name": "NAME0", "arguments": {OSLO}}}\n</tool_call>'
    history = f"[assistant]{call}[user]<tool_response>\nRESULT0\n</tool_response>"
    assert history in render(name, [ASK, *calls(OSLO)], FUNCTIONS)


def test_parallel_calls_take_turns_with_their_own_results(render):
    made, first, second = calls("{}", "{}")
    turns = "".join(f"[assistant]<tool_call>NAME{i}{{}}</tool_call>[tool]RESULT{i}" for i in (0, 1))
    assert render("llama", [ASK, made, second, first]) == f"[user]ASK{turns}[assistant]"


def test_a_developer_stays_one_for_a_template_that_knows_the_role(render):
    knowing = template("{% if m.role == 'developer' %}!{% endif %}" + TURN)
    assert render(knowing, [says("developer", "D"), ASK]).startswith("![developer]D")
    assert render("plain", [says("developer", "D"), ASK]).startswith("[system]D")


def test_the_offline_chat_keeps_the_developers_words(smol):
    messages, source = [says("developer", "DEV"), ASK], TEMPLATES["silent about the system"]
    (output,) = smol.chat(messages, SamplingParams(max_tokens=1), chat_template=source)
    assert output.prompt == "[user]DEV\n\nASK[assistant]"


def test_a_template_that_needs_a_variable_is_probed_with_it(render):
    needy = template(TURN, before="{{ greeting + '!' }}")
    prompt = render(needy, [says("system", "S"), ASK], greeting="Hi")
    assert prompt == "Hi![system]S[user]ASK[assistant]"


def test_of_named_templates_the_one_for_tools_is_probed_for_tools(chat, tokenizer, monkeypatch):
    named = {"default": TEMPLATES["gemma"], "tool_use": refuse("not tools") + TEMPLATES["qwen"]}
    monkeypatch.setattr(tokenizer.hf, "chat_template", named)
    messages = [says("system", "S"), ASK]
    assert chat.prompt(messages)["prompt"] == "[user]S\n\nASK[assistant]"
    expected = json.dumps(FUNCTIONS) + "[system]S[user]ASK[assistant]"
    assert chat.prompt(messages, tools=FUNCTIONS)["prompt"] == expected


@pytest.mark.parametrize("sent", ["reasoning", "reasoning_content"])
@pytest.mark.parametrize("read", ["reasoning", "reasoning_content", "thinking", "thought"])
def test_earlier_reasoning_has_the_name_that_the_template_reads(render, sent, read):
    source = template(f"{{{{ m.{read} }}}}" + TURN + CALLS, TOOLS)
    assert "ASKWHY[assistant]" in render(source, [ASK, *calls(OSLO, **{sent: "WHY"})], FUNCTIONS)


def test_earlier_reasoning_goes_back_between_its_tags_if_the_template_reads_no_key(render):
    messages = [ASK, says("assistant", "SAID", reasoning="WHY"), ASK]
    expected = "[assistant]<think>\nWHY\n</think>\n\nSAID"
    assert expected in render(template(TURN, opening="<think>"), messages)
    assert expected in render("plain", messages, reasoning=THINK)
    assert "WHY" not in render("plain", messages)


OFF = "<think>\n\n</think>\n\n"


@pytest.mark.parametrize(
    ("source", "none", "high"),
    [
        (template(TURN, opening="{% if enable_thinking is false %}OFF{% endif %}"), "OFF", ""),
        (template(TURN, opening="{{ 'ON' if thinking else 'OFF' }}"), "OFF", "ON"),
        (template(TURN, opening="{{ reasoning_effort }}"), "none", "high"),
        (
            template(TURN, refuse("reasoning_effort == 'none'"), "{{ enable_thinking }}"),
            "False",
            "True",
        ),
        ("r1", OFF, "<think>\n"),
        (template(ANSWER_ONLY), OFF, ""),
        ("plain", "", ""),
    ],
)
def test_reasoning_effort_sets_the_templates_own_switch(render, source, none, high):
    for effort, ending in ("none", none), ("high", high):
        assert render(source, [ASK], reasoning_effort=effort) == f"[user]ASK[assistant]{ending}"


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        (template(TURN), formats.HERMES),
        (template(TURN, "{# tools [TOOL_CALLS] #}"), formats.HERMES),
        (template(TURN + OBJECTS, TOOLS), formats.HERMES),
        (template(TURN + OBJECTS, TOOLS + "<|start_of_role|>"), formats.HERMES),
        (template(TURN, TOOLS + "<|start_of_role|>"), formats.GRANITE),
        (template(TURN, TOOLS + "<|start_header_id|>"), formats.LLAMA),
        (template(TURN, TOOLS + "<tool_call><function=x></tool_call>"), formats.QWEN_XML),
        (template(TURN + each_call("[TOOL_CALLS]{{ f | tojson }}"), TOOLS), formats.MISTRAL),
        (template(TURN + CALLS, TOOLS), None),
        (template(TURN, TOOLS), None),
    ],
)
def test_the_format_comes_from_what_the_template_writes(chat, source, expected):
    assert chat.template(True, source).tool_format() == expected
    assert chat.template(True, source).tool_format("granite") == formats.GRANITE


def test_a_model_with_phis_tokens_is_taught_to_use_them():
    hf = AutoTokenizer.from_pretrained(tiny.SMOL)
    hf.add_tokens(["<|tool_call|>", "<|/tool_call|>"], special_tokens=True)
    chat = Chat(SimpleNamespace(tokenizer=Tokenizer(hf), placeholder=None))
    prompt = chat.prompt([ASK, *calls(OSLO)], tools=FUNCTIONS, chat_template=TEMPLATES["phi"])
    call = f'<|tool_call|>[{{"name": "NAME0", "arguments": {OSLO}}}]<|/tool_call|>'
    assert call in prompt["prompt"]


def test_calls_that_are_no_list_are_refused(render):
    with pytest.raises(ValueError, match="tool_calls"):
        render("plain", [says("assistant", "", tool_calls="g")])


@pytest.mark.parametrize(
    ("content", "expected"), [("auto", "Hi"), ("string", "Hi"), ("openai", "[Hi]")]
)
def test_the_format_of_the_content_can_be_chosen(tokenizer, content, expected):
    source = (
        "{% for m in messages %}"
        "{{ m.content if m.content is string else '[' + m.content[0].text + ']' }}{% endfor %}"
    )
    chat = Chat(SimpleNamespace(tokenizer=tokenizer, placeholder=None), content)
    assert chat.prompt([says("user", "Hi")], chat_template=source)["prompt"] == expected
