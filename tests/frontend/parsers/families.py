"""Small chat templates that write a turn as each family's real one does, and a tokenizer for them.

They share no text with `formats.py`, so that each checks the other.
"""

import re
from types import SimpleNamespace
from typing import NamedTuple

import tokenizers
from transformers import PreTrainedTokenizerFast

from octavo.frontend.inputs.chat import Chat
from octavo.frontend.parsers import formats, reasoning
from octavo.frontend.parsers.parser import ReplyParser
from octavo.frontend.tokenization.tokenizer import Tokenizer

END = "<|eos|>"


class Family(NamedTuple):
    tools: formats.ToolFormat
    reasoning: object
    template: str
    tokens: str
    """The special ones, with spaces between."""


def jinja(text):
    """Jinja drops a line break after a block, so `~` stands for one that stays."""
    return text.replace("~", "{{ '\\n' }}")


def each_call(call, between="", opening="", closing=""):
    return (
        "{% if m.tool_calls %}" + opening + "{% for c in m.tool_calls %}{% set f = c.function %}"
        + call + "{% if not loop.last %}" + between + "{% endif %}{% endfor %}" + closing
        + "{% endif %}"
    )  # fmt: skip


def each_argument(argument):
    return "{% for k, v in f.arguments | items %}" + argument + "{% endfor %}"


def thought(opening, closing, key="reasoning_content"):
    return f"{{% if m.{key} %}}{opening}{{{{ m.{key} }}}}{closing}{{% endif %}}"


def turns(reply, opened="", tools="{{ tools | tojson if tools }}", header="[assistant]"):
    return jinja(
        tools + "{% for m in messages %}{% if m.role == 'assistant' %}" + header + reply + END
        + "{% elif m.role == 'tool' %}[result {{ m.tool_call_id }}]{{ m.content }}"
        + "{% else %}[{{ m.role }}]{{ m.content }}{% endif %}{% endfor %}"
        + "{% if add_generation_prompt %}" + header + opened + "{% endif %}"
    )  # fmt: skip


SAID, NAME, JSON = "{{ m.content }}", "{{ f.name }}", "{{ f.arguments | tojson }}"
BARE = "{{ v if v is string else v | tojson }}"
THINK = thought("<think>~", "~</think>~~")
OBJECT = '{"name": "' + NAME + '", "arguments": ' + JSON
NINE = "{{ raise_exception('id') if c.id | length != 9 }}"
GEMMA_VALUE = (
    '{% macro value(v) %}{% if v is string %}<|"|>{{ v }}<|"|>'
    "{% elif v is mapping %}{{ '{' }}{% for k, w in v | dictsort %}{{ k }}:{{ value(w) }}"
    "{{ ',' if not loop.last }}{% endfor %}}"
    "{% elif v is sequence %}[{% for w in v %}{{ value(w) }}{{ ',' if not loop.last }}{% endfor %}]"
    "{% else %}{{ v | tojson }}{% endif %}{% endmacro %}{{ tools | tojson if tools }}"
)
DEEPSEEK_TOKENS = (
    "<｜tool▁calls▁begin｜> <｜tool▁call▁begin｜> <｜tool▁sep｜> <｜tool▁call▁end｜> "
    "<｜tool▁calls▁end｜> <think> </think>"
)
HARMONY_TOKENS = "<|start|> <|channel|> <|constrain|> <|message|> <|end|> <|call|> <|return|>"
START = "<|start|>assistant"


def glm(gap, thinking=THINK, **options):
    argument = f"<arg_key>{{{{ k }}}}</arg_key>{gap}<arg_value>{BARE}</arg_value>{gap}"
    calls = each_call(f"<tool_call>{NAME}{gap}{each_argument(argument)}</tool_call>", gap)
    tokens = (
        "<tool_call> </tool_call> <arg_key> </arg_key> <arg_value> </arg_value> <|observation|>"
    )
    return turns(thinking + SAID + calls, **options), tokens


def invoke(prefix, flag=""):
    argument = f'<{prefix}parameter name="{{{{ k }}}}"{flag}>{BARE}</{prefix}parameter>~'
    return f'<{prefix}invoke name="{NAME}">~{each_argument(argument)}</{prefix}invoke>~'


def dsml(section):
    call = invoke("｜DSML｜", ' string="{{ (v is string) | tojson }}"')
    calls = each_call(call, "", f"~~<｜DSML｜{section}>~", f"</｜DSML｜{section}>")
    reply = "{% if thinking %}<think>{{ m.reasoning_content }}{% endif %}</think>" + SAID + calls
    return turns(reply, "{{ '<think>' if thinking else '</think>' }}"), "｜DSML｜ <think> </think>"


def deepseek(call, between):
    call = f"<｜tool▁call▁begin｜>{call}<｜tool▁call▁end｜>"
    calls = each_call(call, between, "<｜tool▁calls▁begin｜>", "<｜tool▁calls▁end｜>")
    return turns(SAID + calls, tools=""), DEEPSEEK_TOKENS


def function(gap):
    argument = f"<parameter={{{{ k }}}}>{gap}{BARE}{gap}</parameter>~"
    return f"<function={NAME}>~{each_argument(argument)}</function>~"


FAMILIES = {
    "qwen3": Family(
        formats.HERMES,
        reasoning.THINK,
        turns(THINK + SAID + each_call("<tool_call>~" + OBJECT + "}~</tool_call>", "~")),
        "<tool_call> </tool_call> <think> </think>",
    ),
    "qwen3.5": Family(
        formats.QWEN_XML,
        reasoning.THINK,
        turns(
            THINK + SAID + each_call(f"<tool_call>~{function('~')}</tool_call>", "~"), "<think>~"
        ),
        "<tool_call> </tool_call> <think> </think>",
    ),
    "seed": Family(
        formats.SEED,
        reasoning.SEED_THINK,
        turns(
            thought("<seed:think>", "</seed:think>")
            + SAID
            + each_call(f"<seed:tool_call>~{function('')}</seed:tool_call>", "~")
        ),
        "<seed:tool_call> </seed:tool_call> <seed:think> </seed:think>",
    ),
    "gemma4": Family(
        formats.GEMMA4,
        reasoning.GEMMA_THOUGHT,
        turns(
            thought("<|channel>thought~", "~<channel|>", "reasoning")
            + SAID
            + each_call("<|tool_call>call:" + NAME + "{{ value(f.arguments) }}<tool_call|>"),
            "{{ '<|channel>thought\\n<channel|>' if not enable_thinking }}",
            GEMMA_VALUE,
        ),
        '<|tool_call> <tool_call|> <|"|> <|channel> <channel|> <|tool_response>',
    ),
    "glm4.5": Family(formats.GLM45, reasoning.THINK, *glm("~")),
    "glm4.7": Family(formats.GLM47, reasoning.THINK, *glm("")),
    "glm5.3": Family(
        formats.GLM47,
        reasoning.THINK,
        *glm("", "<think>{{ m.reasoning_content }}</think>", opened="<think>"),
    ),
    "kimi": Family(
        formats.KIMI,
        reasoning.THINK,
        turns(
            THINK
            + SAID
            + each_call(
                "<|tool_call_begin|>{{ c.id }}<|tool_call_argument_begin|>"
                + JSON
                + "<|tool_call_end|>",
                opening="<|tool_calls_section_begin|>",
                closing="<|tool_calls_section_end|>",
            )
        ),
        "<|tool_calls_section_begin|> <|tool_call_begin|> <|tool_call_argument_begin|> "
        "<|tool_call_end|> <|tool_calls_section_end|>",
    ),
    "deepseek3": Family(
        formats.DEEPSEEK_V3,
        reasoning.THINK,
        *deepseek("function<｜tool▁sep｜>" + NAME + "~```json~{{ '' + f.arguments }}~```", "~"),
    ),
    "deepseek3.1": Family(
        formats.DEEPSEEK_V31, reasoning.THINK, *deepseek(f"{NAME}<｜tool▁sep｜>{JSON}", "")
    ),
    "deepseek3.2": Family(formats.DEEPSEEK_V32, reasoning.THINK, *dsml("function_calls")),
    "deepseek4": Family(formats.DEEPSEEK_V4, reasoning.THINK, *dsml("tool_calls")),
    "minimax1": Family(
        formats.MINIMAX_M1,
        None,
        turns(SAID + each_call(OBJECT + "}~", "", "<tool_calls>~", "</tool_calls>")),
        "",
    ),
    "minimax2": Family(
        formats.MINIMAX_M2,
        reasoning.THINK,
        turns(
            THINK
            + SAID
            + each_call(invoke(""), "", "<minimax:tool_call>~", "</minimax:tool_call>"),
            "<think>~",
        ),
        "<minimax:tool_call> </minimax:tool_call> <think> </think>",
    ),
    "mistral3": Family(
        formats.MISTRAL,
        None,
        turns(SAID + each_call(NINE + OBJECT + "}", ", ", "[TOOL_CALLS][", "]")),
        "[TOOL_CALLS]",
    ),
    "mistral13": Family(
        formats.MISTRAL_V11,
        reasoning.MISTRAL_THINK,
        turns(thought("[THINK]", "[/THINK]") + SAID + each_call(f"[TOOL_CALLS]{NAME}[ARGS]{JSON}")),
        "[TOOL_CALLS] [ARGS] [THINK] [/THINK]",
    ),
    "lfm2": Family(
        formats.LFM2,
        None,
        turns(
            SAID
            + each_call(
                NAME
                + "("
                + each_argument(
                    "{{ k }}={{ v if v is boolean or v is none else v | tojson }}"
                    "{{ ', ' if not loop.last }}"
                )
                + ")",
                ", ",
                "<|tool_call_start|>[",
                "]<|tool_call_end|>",
            )
        ),
        "<|tool_call_start|> <|tool_call_end|>",
    ),
    "gpt-oss": Family(
        formats.HARMONY,
        reasoning.HARMONY_CHANNELS,
        turns(
            "{{ raise_exception('both') if m.tool_calls and m.content and m.thinking }}"
            + thought("<|channel|>analysis<|message|>", "<|end|>" + START, "thinking")
            + "{% if m.tool_calls %}{% set f = m.tool_calls[0].function %}"
            + f"<|channel|>commentary to=functions.{NAME} <|constrain|>json<|message|>{JSON}"
            + "{% else %}<|channel|>final<|message|>{{ m.content }}{% endif %}",
            tools="Reasoning: {{ reasoning_effort or 'medium' }} {{ tools | tojson if tools }}",
            header=START,
        ),
        HARMONY_TOKENS,
    ),
    "muse": Family(
        formats.MUSE,
        reasoning.MUSE_CHANNELS,
        turns(
            thought(" to=self<|message|>", "<|eom|>" + START)
            + each_call(
                f" to={NAME}<|message|>"
                f"<atem:function_calls>~{invoke('atem:')}</atem:function_calls>",
                "<|eom|>" + START,
            )
            + "{% if not m.tool_calls %} to=user<|message|>{{ m.content }}{% endif %}",
            tools="Strength: {{ reasoning_strength or 'high' }} {{ tools | tojson if tools }}",
            header=START,
        ),
        "<|start|> <|message|> <|eom|> <|eot|>",
    ),
}


def byte_tokenizer(tokens=()):
    """One token for each byte, and these special ones."""
    alphabet = sorted(tokenizers.pre_tokenizers.ByteLevel.alphabet())
    backend = tokenizers.Tokenizer(
        tokenizers.models.BPE({c: i for i, c in enumerate(alphabet)}, [])
    )
    backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = tokenizers.decoders.ByteLevel()
    backend.add_special_tokens([END, *tokens])
    return PreTrainedTokenizerFast(tokenizer_object=backend, eos_token=END, bos_token=END)


def chat_with(template, tokens):
    tokenizer = Tokenizer(byte_tokenizer(tokens))
    tokenizer.hf.chat_template = template
    return Chat(SimpleNamespace(tokenizer=tokenizer, placeholder=None))


def tokens_in(template):
    """A guess at the special tokens of a real template's model."""
    return sorted(set(re.findall(r"<[|｜][^\s<>]+>|<\w+\|>|\[/?[A-Z_]{4,}\]", template)))


def parse(syntax, pieces):
    """Reasoning, content and calls, joined as a client joins them."""
    parser, reasoning, content, calls = ReplyParser(syntax), "", "", []
    for i, piece in enumerate(pieces):
        for kind, text in parser.feed(piece, last=i == len(pieces) - 1):
            reasoning += text * (kind == "reasoning")
            content += text * (kind == "content")
            if kind == "name":
                calls.append((text, ""))
            elif kind == "arguments":
                calls[-1] = calls[-1][0], calls[-1][1] + text
    return reasoning, content, calls
