"""Texts to the tokens that sentence-transformers would embed for them."""

from collections.abc import Callable
from functools import cached_property
from itertools import takewhile

from tokenizers import normalizers

from octavo.core.validation import Side
from octavo.frontend.inputs.processors.text import encode_within
from octavo.frontend.tokenization import long_texts
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.pooling import Pooling
from octavo.weights.repository import LoadError

_PROBES = "0", "1 2 3 4"


class EmbeddingTexts:
    """Tokenises texts with an embedding model's prefix, chat template and way of truncating."""

    def __init__(self, tokenizer: Tokenizer, pooling: Pooling, max_length: int) -> None:
        self._tokenizer = tokenizer
        self._pooling = pooling
        self._max_length = max_length
        # A cross-encoder's template is for pairs, which `PairTexts` joins.
        self._conversation = None if pooling.classes else pooling.conversation
        if pooling.lower_case:
            _lower_case(tokenizer)
        self._in_parts = False
        if conversation := self._conversation:
            if not tokenizer.hf.chat_template:
                raise LoadError("this model embeds messages, but has no chat template; add it")
            self._in_parts = conversation.format == "structured"
            if conversation.format == "auto" and not self._renders():
                self._in_parts = True
            if not self._renders():
                raise LoadError(
                    "the chat template fails on the message that sentence_bert_config.json "
                    "describes; mend one of them"
                )

    def encode(
        self, text: str, add_special_tokens: bool, keep: int | None, side: Side | None
    ) -> list[int]:
        """A text's tokens, truncated to `keep`. Without `keep`, too long a text is refused."""
        special = add_special_tokens and not self._conversation
        text = self._rendered(text)
        if keep is None:
            return encode_within(self._tokenizer, text, special, self._max_length)
        side = side or self._pooling.truncation_side
        tokens = long_texts.kept_tokens(self._tokenizer, text, special, self._max_length, side)
        if len(tokens) <= keep:
            return tokens
        # Pooling may depend on the tokens at either end, so truncation keeps them.
        opening, closing = long_texts.special_tokens(self._tokenizer, special)
        if side == "left":
            return opening[:keep] + tokens[len(tokens) - max(keep - len(opening), 0) :]
        closing = (closing or self._template_ending)[-keep:]
        return tokens[: keep - len(closing)] + closing

    @cached_property
    def _template_ending(self) -> list[int]:
        """The tokens that the chat template puts after any text."""
        if not (self._conversation and self._conversation.keeps_ending):
            return []
        return template_ending(lambda text: self._tokenizer.encode(self._rendered(text), False))

    def _rendered(self, text: str) -> str:
        """The text with its prefix, or as a rendered conversation."""
        prefix, conversation = self._pooling.prefix, self._conversation
        if conversation is None:
            return prefix + text
        turns = [("system", prefix), ("user", text)] if prefix else [("user", text)]
        messages = [
            {"role": role, "content": [{"type": "text", "text": said}] if self._in_parts else said}
            for role, said in turns
        ]
        hf = self._tokenizer.hf
        return hf.apply_chat_template(messages, **conversation.keywords | {"tokenize": False})

    def _renders(self) -> bool:
        from jinja2 import TemplateError

        try:
            return _PROBES[1] in self._rendered(_PROBES[1])
        except (TemplateError, TypeError, ValueError):
            return False


def template_ending(encode: Callable[[str], list[int]]) -> list[int]:
    """The tokens that `encode` puts after any text."""
    pairs = zip(*(reversed(encode(each)) for each in _PROBES), strict=False)
    return [a for a, _ in takewhile(lambda pair: pair[0] == pair[1], pairs)][::-1]


def _lower_case(tokenizer: Tokenizer) -> None:
    """Make the tokenizer lower-case texts. It does so after it has found the special tokens."""
    hf = tokenizer.original()
    if backend := getattr(hf, "backend_tokenizer", None):
        own = [backend.normalizer] if backend.normalizer else []
        backend.normalizer = normalizers.Sequence([normalizers.Lowercase(), *own])
    else:
        getattr(hf, "basic_tokenizer", hf).do_lower_case = True
