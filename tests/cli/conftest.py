from itertools import pairwise

import pytest
import torch
from transformers import LlamaConfig, LlamaForCausalLM

from tests.frontend.parsers.families import END, byte_tokenizer

# The prompt's last character picks the answer. For most messages it is the number of messages.
TEMPLATE = (
    "{% for m in messages %}[{{ m.role }}]{{ m.content.split('</think>')[-1] }}{% endfor %}"
    "{% if add_generation_prompt %}[assistant]"
    "{{ {'loop': 'L', 'think': 'T'}.get(messages[-1].content, (messages | length) % 10) }}"
    "{% endif %}"
)
SCRIPTS = [
    *([str(count), letter, END] for count, letter in enumerate("⓪①②③④⑤⑥⑦⑧⑨")),
    ["L", "x", "y", "x"],
    ["T", "<think>", "h", "m", "</think>", "o", "k", END],
]


@pytest.fixture(scope="session")
def scripted(tmp_path_factory):
    """A model in which each token has one successor. It answers ③ to three messages, xyxy... to
    "loop", and reasons about "think".
    """
    folder = tmp_path_factory.mktemp("scripted")
    tokenizer = byte_tokenizer(["<think>", "</think>"])
    tokenizer.add_tokens(list("⓪①②③④⑤⑥⑦⑧⑨"))
    tokenizer.chat_template = TEMPLATE
    tokenizer.save_pretrained(folder)
    sizes = {"hidden_size": 64, "intermediate_size": 32, "num_attention_heads": 2}
    ends = {"eos_token_id": tokenizer.eos_token_id, "max_position_embeddings": 1 << 17}
    model = LlamaForCausalLM(
        LlamaConfig(vocab_size=len(tokenizer), num_hidden_layers=1, **sizes, **ends)
    )
    pairs = [pair for script in SCRIPTS for pair in pairwise(script)]
    with torch.no_grad():
        for name, parameter in model.named_parameters():
            parameter.fill_("norm" in name)
        for channel, pair in enumerate(pairs):
            token, successor = tokenizer.convert_tokens_to_ids(list(pair))
            model.model.embed_tokens.weight[token, channel] = 1
            model.lm_head.weight[successor, channel] = 5
    model.save_pretrained(folder)
    return str(folder)
