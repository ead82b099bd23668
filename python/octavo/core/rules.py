"""Settings of transformers' `generate` that a model may be saved with, and vLLM has no name for."""

from collections.abc import Collection
from typing import Literal

from msgspec import Struct

from octavo.core.validation import Count, InvalidValue, Positive


class Timestamps(Struct, frozen=True, kw_only=True):
    """The tokens with which Whisper marks the time."""

    first: Positive
    """That of 0 s. Each later id is a later time, and the one before it is <|notimestamps|>."""
    end_of_text: Count
    latest_start: Count | None = None
    """How many ids after `first` the first timestamp may be."""


class Rules(Struct, frozen=True, kw_only=True, omit_defaults=True):
    """Bans and length limits, named as in `GenerationConfig`. A length counts the prompt."""

    no_repeat_ngram_size: Count = 0
    bad_words_ids: tuple[tuple[Count, ...], ...] = ()
    suppress_tokens: tuple[Count, ...] = ()
    begin_suppress_tokens: tuple[Count, ...] = ()
    min_length: Count = 0
    max_length: Positive | None = None
    """The length at which an answer that has no `max_tokens` ends."""
    max_new_tokens: Count | None = None
    """Where the end token is forced. `SamplingParams` sets this to its `max_tokens`."""
    forced_eos_token_id: Count | None = None
    early_stopping: bool | Literal["never"] = False
    forced_opening: Count = 0
    """How many of the prompt's tokens transformers would generate, and count in a beam's length."""
    timestamps: Timestamps | None = None
    """If given, the answer must be segments of text, each between two timestamps."""

    @property
    def tokens(self) -> list[int]:
        """Every token id that the rules name."""
        words = (token for word in self.bad_words_ids for token in word)
        forced = [] if self.forced_eos_token_id is None else [self.forced_eos_token_id]
        times = [self.timestamps.first] if self.timestamps else []
        return [*words, *self.suppress_tokens, *self.begin_suppress_tokens, *forced, *times]

    @property
    def edits_logits(self) -> bool:
        """Whether a token may be banned or forced. Most models are saved with only a length."""
        return bool(self.tokens or self.min_length or self.no_repeat_ngram_size)

    @property
    def reads_text(self) -> bool:
        """Whether `banned_after` may ban a token."""
        return bool(self.no_repeat_ngram_size) or any(len(w) > 1 for w in self.bad_words_ids)

    def banned_at(self, length: int, generated: int, stop_tokens: Collection[int]) -> list[int]:
        """The tokens banned after any `length` tokens, of which `generated` are the answer."""
        banned = [*self.suppress_tokens, *(() if generated else self.begin_suppress_tokens)]
        banned += (w[0] for w in self.bad_words_ids if len(w) == 1 and w[0] not in stop_tokens)
        if length < self.min_length:
            banned += stop_tokens
        return banned

    def banned_after(self, tokens: list[int]) -> list[int]:
        """The further tokens that are banned because of what `tokens` holds."""
        words = filter(None, self.bad_words_ids)
        banned = [last for *start, last in words if start and tokens[-len(start) :] == start]
        if self.no_repeat_ngram_size:
            banned += _repeating(tokens, self.no_repeat_ngram_size)
        return banned

    def forced(self, length: int, generated: int) -> int | None:
        """The token that must follow `length` tokens, whatever is banned."""
        is_last = length + 1 == self.max_length or generated + 1 == self.max_new_tokens
        return self.forced_eos_token_id if is_last else None

    def room(self, prompt: int, wanted: int) -> int:
        """How many of `wanted` tokens may follow a prompt of this length."""
        if self.max_length is None:
            return wanted
        if prompt >= self.max_length:
            raise InvalidValue(
                f"the prompt has {prompt} tokens, and the model's generation_config.json ends a "
                f"text at max_length={self.max_length}; set max_tokens",
                "max_tokens",
            )
        return min(wanted, self.max_length - prompt)


def _repeating(tokens: list[int], size: int) -> set[int]:
    """The tokens that would complete an n-gram which `tokens` holds already."""
    reach = size - 1
    recent = tokens[len(tokens) - reach :]
    return {tokens[i] for i in range(reach, len(tokens)) if tokens[i - reach : i] == recent}
