"""A GGUF vocabulary as a pipeline of the `tokenizers` library."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

from tokenizers import (
    AddedToken,
    Regex,
    Tokenizer,
    decoders,
    models,
    normalizers,
    pre_tokenizers,
    processors,
)

from octavo.frontend.tokenization.gguf.splitting import SPLITTINGS
from octavo.weights.gguf.tokens import CONTROL, NORMAL, UNKNOWN, UNUSED, USER_DEFINED, token_types
from octavo.weights.repository import LoadError

_SPACE = "\u2581"
_KEYS = {
    "bos": "bos_token_id",
    "eos": "eos_token_id",
    "unk": "unknown_token_id",
    "pad": "padding_token_id",
    "sep": "seperator_token_id",
}
_USUAL_IDS = {
    "llama": {"unk": 0, "bos": 1, "eos": 2},
    "bert": {"pad": 0, "unk": 100, "bos": 101, "sep": 102},
    "t5": {"pad": 0, "eos": 1, "unk": 2},
}


class Vocabulary:
    """The `tokenizer.ggml` settings of the file `name`."""

    def __init__(self, metadata: dict[str, Any], name: str) -> None:
        self._metadata, self.name = metadata, name
        self.kind = self.get("model", "none")
        tokens = self.get("tokens", [])
        self.types = token_types(metadata)
        # The converter pads a vocabulary to the embedding's size. Those ids stand for no text.
        used = [i for i, kind in enumerate(self.types) if kind != UNUSED]
        self.tokens = [token or f"[EMPTY_{i}]" for i, token in enumerate(tokens[: used[-1] + 1])]

    def get(self, key: str, default: Any = None) -> Any:
        return self._metadata.get(f"tokenizer.ggml.{key}", default)

    @cached_property
    def ids(self) -> dict[str, int]:
        return {token: i for i, token in enumerate(self.tokens)}

    def id_of(self, role: str) -> int | None:
        """The id of a token such as `bos`."""
        found = self.get(_KEYS[role], _USUAL_IDS.get(self.kind, {}).get(role))
        return found if found is not None and 0 <= found < len(self.tokens) else None

    def token(self, role: str) -> str | None:
        return None if (found := self.id_of(role)) is None else self.tokens[found]

    def roles(self) -> dict[str, str]:
        """The tokens that a chat template knows by name, such as `bos_token`."""
        return {f"{role}_token": token for role in _KEYS if (token := self.token(role))}

    def added_tokens(self) -> list[AddedToken]:
        """The tokens that are found in a text before the rest of it is split."""
        # Phi-3's swallow the white space after them, which a file has no setting for.
        model = str(self._metadata.get("general.name", "")).lower()
        strips = "phi-3" in model or "phi3" in model
        return [
            AddedToken(
                token,
                special=kind != USER_DEFINED,
                normalized=False,
                rstrip=strips and token not in ("<unk>", "<s>", "<|endoftext|>"),
            )
            for token, kind in zip(self.tokens, self.types, strict=False)
            if kind in (CONTROL, UNKNOWN, USER_DEFINED)
        ]


def build_pipeline(metadata: dict[str, Any], name: str) -> tuple[Tokenizer, dict[str, str]]:
    """A file's tokenizer, and its tokens by role."""
    kind = metadata.get("tokenizer.ggml.model", "none")
    if kind not in _BUILDERS:
        raise _unknown(name, f"the tokenizer {kind!r}")
    vocabulary = Vocabulary(metadata, name)
    tokenizer = _BUILDERS[kind](vocabulary)
    tokenizer.add_tokens(vocabulary.added_tokens())
    return tokenizer, vocabulary.roles()


def _byte_level(vocabulary: Vocabulary) -> Tokenizer:
    if (pre := vocabulary.get("pre") or "default") not in SPLITTINGS:
        raise _unknown(vocabulary.name, f"the pre-tokenizer {pre!r}")
    splitting = SPLITTINGS[pre]
    tokenizer = Tokenizer(
        models.BPE(vocabulary.ids, _stored_merges(vocabulary), ignore_merges=splitting.whole_words)
    )
    splits = (pre_tokenizers.Split(Regex(each), "isolated") for each in splitting.patterns)
    as_bytes = pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Sequence([*splits, as_bytes])
    tokenizer.decoder = decoders.ByteLevel()
    tokenizer.post_processor = _enclosing(vocabulary, bos=splitting.adds_bos)
    return tokenizer


def _sentencepiece(vocabulary: Vocabulary) -> Tokenizer:
    prefixed = vocabulary.get("add_space_prefix", True)
    tokenizer = _with_byte_fallback(vocabulary, _scored_merges(vocabulary), prefixed)
    tokenizer.post_processor = _enclosing(vocabulary, bos=True)
    return tokenizer


def _gemma4(vocabulary: Vocabulary) -> Tokenizer:
    tokenizer = _with_byte_fallback(vocabulary, _stored_merges(vocabulary), prefixed=False)
    tokenizer.pre_tokenizer = pre_tokenizers.Split(Regex(r"\n+"), "isolated")
    tokenizer.post_processor = _template(vocabulary, "bos", None)  # Early files deny it.
    return tokenizer


def _wordpiece(vocabulary: Vocabulary) -> Tokenizer:
    """A file marks the pieces that start a word, where BERT marks those that go on with one."""

    def spelled(token: str, kind: int) -> str:
        if token.startswith(_SPACE) and token != _SPACE:
            return token[1:]
        return f"##{token}" if kind == NORMAL else token

    vocabulary.tokens = list(map(spelled, vocabulary.tokens, vocabulary.types))
    tokenizer = Tokenizer(models.WordPiece(vocabulary.ids, unk_token=vocabulary.token("unk")))
    lower = vocabulary.get("normalizer.lowercase", True)
    tokenizer.normalizer = normalizers.BertNormalizer(
        strip_accents=vocabulary.get("normalizer.strip_accents", lower), lowercase=lower
    )
    tokenizer.pre_tokenizer = pre_tokenizers.BertPreTokenizer()
    tokenizer.decoder = decoders.WordPiece()
    tokenizer.post_processor = _template(vocabulary, "bos", "sep", second_type=1)
    return tokenizer


def _unigram(vocabulary: Vocabulary) -> Tokenizer:
    scored = list(zip(vocabulary.tokens, map(float, vocabulary.get("scores")), strict=False))
    tokenizer = Tokenizer(models.Unigram(scored, vocabulary.id_of("unk")))
    steps: list[Any] = [normalizers.NFC()] if vocabulary.get("normalizer.nfc") else []
    if table := vocabulary.get("precompiled_charsmap"):
        steps.append(normalizers.Precompiled(bytes(each & 0xFF for each in table)))
    prefixed = vocabulary.get("add_space_prefix", False)
    if vocabulary.get("remove_extra_whitespaces"):
        steps.append(normalizers.Replace(Regex(r"\A +| +\z|(?<= ) +"), ""))
        prefixed = True
    steps += _marking_spaces(prefixed)
    if prefixed:  # But not to a text that is all spaces.
        steps.append(normalizers.Replace(Regex(rf"\A{_SPACE}(?={_SPACE}*\z)"), ""))
    tokenizer.normalizer = normalizers.Sequence(steps)
    tokenizer.decoder = decoders.Metaspace()
    tokenizer.post_processor = _enclosing(vocabulary, bos=False, eos=True)
    return tokenizer


def _with_byte_fallback(
    vocabulary: Vocabulary, merges: list[tuple[str, str]], prefixed: bool
) -> Tokenizer:
    unknown = vocabulary.token("unk")
    tokenizer = Tokenizer(models.BPE(vocabulary.ids, merges, unk_token=unknown, byte_fallback=True))
    tokenizer.normalizer = normalizers.Sequence(_marking_spaces(prefixed))
    steps = [decoders.Replace(_SPACE, " "), decoders.ByteFallback(), decoders.Fuse()]
    tokenizer.decoder = decoders.Sequence([*steps, decoders.Strip(" ", left=int(prefixed))])
    return tokenizer


def _marking_spaces(prefixed: bool) -> list[Any]:
    return [*[normalizers.Prepend(_SPACE)] * prefixed, normalizers.Replace(" ", _SPACE)]


def _stored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    ids, merges = vocabulary.ids, []
    for merge in vocabulary.get("merges", []):
        cut = merge.find(" ", 1)
        left, right = merge[:cut], merge[cut + 1 :]
        if left in ids and right in ids and left + right in ids:
            merges.append((left, right))
    return merges


def _scored_merges(vocabulary: Vocabulary) -> list[tuple[str, str]]:
    """SentencePiece joins the two neighbours that make the best token, the leftmost among equals.

    So of equal merges, such as those of spaces, the one that extends the longest piece is first.
    """
    ids, scores = vocabulary.ids, vocabulary.get("scores") or [0.0] * len(vocabulary.tokens)
    normal = {score for score, kind in zip(scores, vocabulary.types, strict=True) if kind == NORMAL}
    if len(normal) == 1:  # Converted from a tokenizer.json, whose ids are in the scores' order.
        scores = [-i for i in range(len(scores))]
    ranked = [
        (-scores[i], -cut, i, token[:cut], token[cut:])
        for token, i in ids.items()
        for cut in range(1, len(token))
        if token[:cut] in ids and token[cut:] in ids
    ]
    return [each[-2:] for each in sorted(ranked)]


def _enclosing(vocabulary: Vocabulary, bos: bool, eos: bool = False) -> Any:
    """What goes around a text. `bos` and `eos` hold if the file does not say."""
    bos, eos = vocabulary.get("add_bos_token", bos), vocabulary.get("add_eos_token", eos)
    return _template(vocabulary, "bos" if bos else None, "eos" if eos else None)


def _template(
    vocabulary: Vocabulary, first: str | None, last: str | None, second_type: int = 0
) -> Any:
    """A post-processor that puts the tokens of these roles before and after a text."""
    ids = {role: i for role in (first, last) if role and (i := vocabulary.id_of(role)) is not None}
    opening, closing = ([role] if role in ids else [] for role in (first, last))
    single = [*opening, "$A", *closing]
    # RoBERTa's pairs, which have one type, are parted by two tokens.
    second = [*([] if second_type else closing), "$B", *closing]
    return processors.TemplateProcessing(
        single=single,
        pair=[*single, *(f"{each}:{second_type}" for each in second)],
        special_tokens=[
            {"id": role, "ids": [i], "tokens": [vocabulary.tokens[i]]} for role, i in ids.items()
        ],
    )


def _unknown(name: str, what: str) -> LoadError:
    return LoadError(
        f"{name} has {what}, which Octavo does not know. Name the original model's tokenizer with "
        f"tokenizer=."
    )


_BUILDERS: dict[str, Callable[[Vocabulary], Tokenizer]] = {
    "gpt2": _byte_level,
    "llama": _sentencepiece,
    "gemma4": _gemma4,
    "bert": _wordpiece,
    "t5": _unigram,
}
