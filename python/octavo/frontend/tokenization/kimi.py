"""Kimi's tokenizer, from its tiktoken file and without its code.

The file has only each token's rank. The pattern that splits a text is in the model's own module,
and transformers, unless it may run that, silently takes another, which gives other tokens.
"""

import base64
import json
from typing import Any

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, pre_tokenizers

from octavo.frontend.tokenization.byte_level import BYTE_LEVEL

CLASS = "tokenization_kimi.TikTokenTokenizer"
RANKS = "tiktoken.model"

_RESERVED = 256
_LEAD, _ENDING = r"[^\r\n\p{L}\p{N}]?", "(?i:'s|'t|'re|'ve|'m|'ll|'d)?"
_UPPER = r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}&&[^\p{Han}]]"
_WORDS = (
    rf"\p{{Han}}+|{_LEAD}{_UPPER}*{_LOWER}+{_ENDING}|{_LEAD}{_UPPER}+{_LOWER}*{_ENDING}"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)


def converted(ranks: bytes, settings: dict[str, Any]) -> dict[str, bytes]:
    """tokenizer.json and tokenizer_config.json, from the tiktoken file and its settings."""
    symbols = {byte: symbol for symbol, byte in BYTE_LEVEL.items()}
    ids = {
        base64.b64decode(token).decode("latin-1").translate(symbols): int(rank)
        for token, rank in (line.split() for line in ranks.splitlines() if line)
    }
    tokenizer = Tokenizer(models.BPE(ids, _merges(ids), ignore_merges=True))
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    split = pre_tokenizers.Split(Regex(_WORDS), "isolated")
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([split, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    named = settings.get("added_tokens_decoder") or {}
    added = (
        named.get(str(i)) or {"content": f"<|reserved_token_{i}|>", "special": True}
        for i in range(len(ids), len(ids) + _RESERVED)
    )
    tokenizer.add_tokens(
        [AddedToken(t["content"], special=t.get("special", False), normalized=False) for t in added]
    )
    settings = {key: value for key, value in settings.items() if key != "auto_map"}
    settings["tokenizer_class"] = "TokenizersBackend"
    texts = {"tokenizer.json": tokenizer.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return {name: text.encode() for name, text in texts.items()}


def _merges(ids: dict[str, int]) -> list[tuple[str, str]]:
    """tiktoken joins the two neighbours that make the token of the lowest rank."""
    ranked = [
        (rank, ids[token[:cut]], token[:cut], token[cut:])
        for token, rank in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [each[2:] for each in sorted(ranked)]
