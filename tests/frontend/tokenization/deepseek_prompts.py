"""Random conversations, and digests of the prompts that vLLM builds of them for DeepSeek's models.

To record them again: python -m tests.frontend.tokenization.deepseek_prompts PATH/TO/vllm/tokenizers
"""

import hashlib
import json
import random
import sys
from importlib import import_module
from pathlib import Path
from types import ModuleType
from unittest.mock import MagicMock

RECORD = Path(__file__).with_suffix(".json")
FAMILIES = "deepseek_v32", "deepseek_v4"
CASES = 100

TOOLS = [
    {
        "type": "function",
        "function": {"name": name, "description": "Ça <va>.", "parameters": schema},
    }
    for name, schema in [("edit", {"properties": {"code": {"type": "string"}}}), ("now", {})]
]
ARGUMENTS = [{}, {"code": ' a < "é"\n'}, {"items": [1, {"é": None}], "n": "3", "on": False}]
VARIABLES = [{}, {"thinking": True}, {"enable_thinking": True}, {"thinking": False}]
EFFORTS = "none", "minimal", "medium", "high", "xhigh", "max"


def conversation(family, seed):
    """Messages, tools and variables."""
    pick = random.Random(seed)
    tools = TOOLS[: pick.choice([0, 1, 2])]

    def says(role, text=None):
        return {"role": role, "content": f" {role} {pick.random():.2f}\n" if text is None else text}

    def answer(text=None, **fields):
        return says("assistant", text) | {"reasoning": f"why {pick.random():.2f}"} | fields

    def round_of_calls():
        calls = [
            {"id": f"c{i}", "function": {"name": "edit", "arguments": json.dumps(arguments)}}
            for i, arguments in enumerate(pick.sample(ARGUMENTS, pick.randint(1, 3)))
        ]
        results = [says("tool") | {"tool_call_id": c["id"]} for c in pick.sample(calls, len(calls))]
        return [answer(pick.choice(["", None]), tool_calls=calls), *results]

    messages = [says("system") for _ in range(pick.choice([0, 0, 1, 1, 2]))]
    for turn in range(pick.randint(1, 3)):
        if turn and pick.random() < 0.8:
            messages += [answer()] + [says("system")] * (pick.random() < 0.3)
        messages.append(says("user"))
        for _ in range(pick.randint(0, 2) if tools else 0):
            messages += round_of_calls()
    variables = dict(pick.choice(VARIABLES))
    if family == "deepseek_v4" and not variables:
        variables = pick.choice(
            [{"drop_thinking": False}, *({"reasoning_effort": e} for e in EFFORTS)]
        )
    elif family == "deepseek_v4" and pick.random() < 0.3:
        variables = {}
    return messages, tools, variables


def digest(prompt):
    return hashlib.sha256(prompt.encode()).hexdigest()[:8]


def encoder(folder, family):
    """vLLM's `apply_chat_template`, without the rest of vLLM."""
    package = ModuleType("vllm.tokenizers")
    package.__path__ = [folder]
    others = "vllm", "vllm.renderers.chat_utils", "vllm.tokenizers.hf", "vllm.tokenizers.protocol"
    sys.modules.update({name: MagicMock() for name in others} | {package.__name__: package})
    wrap = getattr(import_module(f"vllm.tokenizers.{family}"), f"get_{family}_tokenizer")
    return wrap(type("Plain", (), {"get_added_vocab": lambda _: {}})()).apply_chat_template


def record(folder):
    digests = {}
    for family in FAMILIES:
        encode, cases = encoder(folder, family), (conversation(family, i) for i in range(CASES))
        prompts = (
            encode(messages, tools, tokenize=False, **more) for messages, tools, more in cases
        )
        digests[family] = " ".join(map(digest, prompts))
    RECORD.write_text(json.dumps(digests, indent=2) + "\n")


if __name__ == "__main__":
    record(sys.argv[1])
