"""Kimi's tokenizer, from a tiktoken file, against tiktoken with the published pattern."""

import base64
import json
import random
from collections import Counter

import pytest
import tiktoken
from transformers import Kimi_K25Config

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.frontend.tokenization.tokenizer import Tokenizer

UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
PATTERN = "|".join(
    [
        r"[\p{Han}]+",
        r"[^\r\n\p{L}\p{N}]?" + f"{UPPER}*{LOWER}+(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        r"[^\r\n\p{L}\p{N}]?" + f"{UPPER}+{LOWER}*(?i:'s|'t|'re|'ve|'m|'ll|'d)?",
        *(r"\p{N}{1,3}", r" ?[^\s\p{L}\p{N}]+[\r\n]*", r"\s*[\r\n]+", r"\s+(?!\S)", r"\s+"),
    ]
)
PIECES = ["the", "The", "HTTP", "'s", "'LL", " ", "  ", "\n", "\r\n", "12", "3", "中文", "の", "é"]
PIECES += ["!", "a", "\u0301", "🙂", "<think>", "<|im_end|>"]


def text_of(rng, length):
    return "".join(rng.choices(PIECES, k=length))


@pytest.fixture
def published(tmp_path):
    """A folder as Kimi's, whose tokens also span the places where a text is split, and its ids."""
    sample = text_of(random.Random(0), 3000).encode()
    runs = Counter(sample[i : i + n] for n in range(2, 7) for i in range(len(sample) - n))
    tokens = [bytes([byte]) for byte in range(256)] + [run for run, _ in runs.most_common(1500)]
    lines = (f"{base64.b64encode(token).decode()} {rank}\n" for rank, token in enumerate(tokens))
    (tmp_path / "tiktoken.model").write_text("".join(lines))
    special = {"[EOS]": len(tokens) + 1, "<|im_end|>": len(tokens) + 2, "<think>": len(tokens) + 22}
    added = {i: {"content": name, "special": name != "<think>"} for name, i in special.items()}
    settings = {"added_tokens_decoder": added, "eos_token": "[EOS]"}
    settings |= {
        "additional_special_tokens": ["<|im_end|>"],
        "tokenizer_class": "TikTokenTokenizer",
    }
    settings |= {"auto_map": {"AutoTokenizer": ["tokenization_kimi.TikTokenTokenizer", None]}}
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(settings))
    (tmp_path / "tokenization_kimi.py").write_text("raise SystemExit('this must not run')")
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<|im_end|>")
    Kimi_K25Config().save_pretrained(tmp_path)
    ranks = {token: rank for rank, token in enumerate(tokens)}
    return tiktoken.Encoding("kimi", pat_str=PATTERN, mergeable_ranks=ranks, special_tokens=special)


def load(folder):
    return Tokenizer.load(ModelOptions(str(folder)), FrontendOptions())


def test_ids_and_bytes_are_tiktokens(published, tmp_path):
    tokenizer, rng = load(tmp_path), random.Random(1)
    for text in (text_of(rng, 30) for _ in range(100)):
        ids = tokenizer.encode(text)
        assert ids == published.encode(text, allowed_special="all"), text
        assert b"".join(map(tokenizer.token_bytes, ids)) == text.encode()
    end, think = published.encode("<|im_end|><think>", allowed_special="all")
    assert end in tokenizer.special_ids and think not in tokenizer.special_ids
    chat = tokenizer.hf.apply_chat_template([{"role": "user", "content": "a"}], tokenize=False)
    assert chat == "a<|im_end|>"


def test_a_damaged_file_is_refused_with_a_cure(published, tmp_path):
    (tmp_path / "tiktoken.model").write_text("version https://git-lfs.github.com/spec/v1\n")
    with pytest.raises(ValueError, match=r"cannot load the tokenizer .* Name another"):
        load(tmp_path)


def test_another_models_tiktoken_file_needs_its_code(published, tmp_path):
    path = tmp_path / "tokenizer_config.json"
    path.write_text(path.read_text().replace("tokenization_kimi", "tokenization_other"))
    with pytest.raises(ValueError, match="Pass trust_remote_code=True"):
        load(tmp_path)
