"""Text to token ids as `AutoTokenizer` gives them, and each token id to its bytes."""

import re
from collections.abc import Iterable
from typing import Any

from octavo.core.options import FrontendOptions, ModelOptions
from octavo.core.validation import InvalidValue
from octavo.frontend.pinning import tokenizer_repository
from octavo.frontend.tokenization.built_in import built_in_template
from octavo.frontend.tokenization.byte_level import BYTE_LEVEL
from octavo.frontend.tokenization.loading import load_tokenizer
from octavo.frontend.tokenization.saved import SavedTokenizer, template_settings

_BYTE_FALLBACK = re.compile(r"<0x([0-9A-F]{2})>")
_LONG_TOKENS = 16 << 10


class Tokenizer:
    """A transformers tokenizer, `hf`, with what streaming needs: the bytes of each token.

    `hf` may be a `SavedTokenizer`. To change more than its chat template, use `original`.
    """

    def __init__(self, hf: Any) -> None:
        self.hf = hf
        added = hf.added_tokens_decoder
        self.added: dict[int, str] = {i: token.content for i, token in added.items()}
        self.special_ids = {i for i, t in added.items() if t.special}.union(hf.all_special_ids)
        self._byte_level = hf.convert_tokens_to_string(["a", "\u0120a"]) == "a a"
        self._bytes: dict[int, bytes] = {}

    @staticmethod
    def load(model: ModelOptions, options: FrontendOptions) -> "Tokenizer":
        repository = tokenizer_repository(model, options)
        hf = load_tokenizer(repository, slow=options.tokenizer_mode == "slow")
        if template := built_in_template(model, options.tokenizer_mode, bool(hf.chat_template)):
            hf.chat_template = template
        return Tokenizer(hf)

    def original(self) -> Any:
        """The transformers tokenizer itself. It serves from now on, so changes to it apply."""
        if isinstance(hf := self.hf, SavedTokenizer):
            self.hf = hf.original()
        return self.hf

    def encode(self, text: str, add_special_tokens: bool = True) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise InvalidValue(
                f"character {error.start} of the text is a lone surrogate; send valid Unicode",
                "prompt",
            ) from None
        return self.hf.encode(text, add_special_tokens=add_special_tokens, verbose=False)

    def check_template_variables(self, names: Iterable[str]) -> None:
        """Refuse transformers' own settings, the template among them, which are passed alike."""
        if refused := template_settings(self.hf).intersection(names) - {"documents"}:
            raise InvalidValue(
                f"chat_template_kwargs cannot set {min(refused)}; it is not a variable",
                "chat_template_kwargs",
            )

    def decode(self, tokens: list[int]) -> str:
        if len(tokens) > _LONG_TOKENS and hasattr(self.hf, "backend_tokenizer"):
            # Only this form lets other threads run meanwhile.
            return self.hf.backend_tokenizer.decode_batch([tokens], skip_special_tokens=False)[0]
        return self.hf.decode(tokens, clean_up_tokenization_spaces=False)

    def token_bytes(self, token_id: int) -> bytes:
        """The bytes that a token adds in the middle of a text. They may be part of a character."""
        if token_id not in self._bytes:
            self._bytes[token_id] = self._find_bytes(token_id)
        return self._bytes[token_id]

    def _find_bytes(self, token_id: int) -> bytes:
        token = self.hf.convert_ids_to_tokens(token_id)
        if token is None:  # Models pad their vocabulary.
            return b""
        if self._byte_level and token_id in self.added:
            return token.encode()
        if self._byte_level and all(symbol in BYTE_LEVEL for symbol in token):
            return bytes(BYTE_LEVEL[symbol] for symbol in token)
        if match := _BYTE_FALLBACK.fullmatch(token):
            return bytes.fromhex(match[1])
        # Decoders drop a leading space at the start of a text, so decode behind another token.
        return self.hf.convert_tokens_to_string(["a", token]).removeprefix("a").encode()
