"""The tokens that tell Whisper what to do, and what a model's generation config has chosen."""

import reprlib
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct
from transformers.models.whisper.tokenization_whisper import TO_LANGUAGE_CODE

from octavo.core.validation import Count, InvalidValue, checked

_Position = Annotated[int, Meta(ge=1, le=3)]


class _Saved(Struct):
    is_multilingual: bool = True
    lang_to_id: dict[str, Count] = {}
    task_to_id: dict[str, Count] = {}
    language: str | None = None
    task: Literal["transcribe", "translate"] | None = None
    forced_decoder_ids: list[tuple[_Position, Count | None]] = []
    no_timestamps_token_id: Count | None = None
    prev_sot_token_id: Count | None = None
    max_initial_timestamp_index: Count | None = None


class WhisperPrompt:
    """Whisper's language, task and control tokens. One that the config does not name is None."""

    def __init__(self, settings: dict[str, Any]) -> None:
        saved = checked("Whisper's settings", settings, _Saved)
        names = saved.lang_to_id if saved.is_multilingual else {}
        self.languages: dict[str, int] = {k.strip("<|>"): v for k, v in names.items()}
        """Each language's token, by its code. Empty if the model knows only English."""
        self.no_timestamps: int | None = saved.no_timestamps_token_id
        self.start_of_previous: int | None = saved.prev_sot_token_id
        self.latest_start: int | None = saved.max_initial_timestamp_index
        self.translation: int | None = saved.task_to_id.get("translate")

        # The older `forced_decoder_ids` counts only if `language` and `task` are not set.
        forced = {} if saved.language or saved.task else dict(saved.forced_decoder_ids)
        forced = forced if len(forced) > 1 or names else {}  # For English, it bans timestamps.
        forced = {place: token for place, token in forced.items() if token != self.no_timestamps}
        self.language = self.language_token(saved.language) if saved.language else forced.get(1)
        self.task: int | None = forced.get(2, saved.task_to_id.get(saved.task or "transcribe"))
        if saved.task == "translate" and self.task is None:
            raise InvalidValue("task='translate' needs task_to_id")
        self.translates = self.task is not None and self.task == self.translation

    def language_token(self, language: str) -> int | None:
        """A language's token, from its code, its name in English, or the token's own text."""
        name = language.lower().strip("<|>")
        code = TO_LANGUAGE_CODE.get(name, name)
        if code not in (known := list(self.languages) or ["en"]):
            raise InvalidValue(
                f"this model has no language {reprlib.repr(language)}; use one of "
                f"{', '.join(known)}",
                "language",
            )
        return self.languages.get(code)
