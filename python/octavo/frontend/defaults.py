"""What a model's generation_config.json says about generating from it."""

import reprlib
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from octavo.core.sampling_params import SamplingParams, against_beams
from octavo.core.validation import Count, InvalidValue, checked
from octavo.frontend.readers.text import Reader
from octavo.frontend.tokenizer import Tokenizer
from octavo.models.config import read_config
from octavo.weights.repository import LoadError, Repository

Keywords = dict[str, Any]
"""Of `SamplingParams`."""

_FILE = "generation_config.json"
_PENALTIES = {"repetition_penalty": 1, "presence_penalty": 0, "frequency_penalty": 0}
_DRAWING = "temperature", "top_p", "top_k", "min_p", *_PENALTIES
_SUPPRESSING = "suppress_tokens", "begin_suppress_tokens"
# What would change transformers' answer and has no option here, with the value that does nothing.
_NO_OPTION: dict[str, Any] = {
    **dict.fromkeys(["no_repeat_ngram_size", "encoder_no_repeat_ngram_size"], 0),
    **dict.fromkeys(["epsilon_cutoff", "eta_cutoff", "penalty_alpha"], 0),
    **dict.fromkeys(["encoder_repetition_penalty", "typical_p", "num_beam_groups"], 1),
    **dict.fromkeys(["forced_eos_token_id", "exponential_decay_length_penalty"]),
    **{name: [] for name in ("bad_words_ids", "sequence_bias", *_SUPPRESSING)},
}


class GenerationDefaults:
    def __init__(self, repository: Repository, tokenizer: Tokenizer | None, reader: Reader) -> None:
        values = repository.read_json(_FILE)
        if values is None and reader.opening:  # Many encoder-decoders are older than that file.
            values = repository.read_json("config.json")
        values = {name: value for name, value in (values or {}).items() if value is not None}
        self.eos_tokens = eos_tokens(repository, tokenizer)
        with _blaming(repository):
            self.lengths = _lengths(values, len(reader.opening))
            self._drawing = {name: values[name] for name in _DRAWING if name in values}
            self._beams = _beams(values)
            for searches in False, True:
                SamplingParams(**self.under({"use_beam_search": searches}))
        idle = _NO_OPTION | (
            _PENALTIES | {"early_stopping": False} if self._beams else {"num_beams": 1}
        )
        if not reader.opening:  # It counts the prompt, so no one `min_tokens` stands for it.
            idle["min_length"] = 0
        applied = _SUPPRESSING if reader.modality == "audio" else ()  # By `Transcription`.
        self.not_applied = [
            f"{name}={reprlib.repr(values[name])}"
            for name, neutral in idle.items()
            if values.get(name, neutral) != neutral and name not in applied
        ]

    def under(self, given: Keywords) -> Keywords:
        """A request's keywords, and those of the model's that do not contradict them."""
        searches = given.get("use_beam_search")
        if searches is None:
            searches = self._beams and not (given.get("temperature") or against_beams(given))
        own = self.lengths | (self._beams if searches else self._drawing)
        if "best_of" in own:
            own["best_of"] = max(own["best_of"], given.get("n", 1))
        most = (own | given).get("max_tokens", SamplingParams.max_tokens)
        if "min_tokens" in own and most is not None:
            own["min_tokens"] = min(own["min_tokens"], most)
        return own | given


def eos_tokens(repository: Repository, tokenizer: Tokenizer | None) -> frozenset[int]:
    eos = (repository.read_json(_FILE) or {}).get("eos_token_id")
    if eos is None:
        eos = getattr(read_config(repository), "eos_token_id", None)
    with _blaming(repository):
        eos = checked("eos_token_id", eos, int | list[int] | None)
    tokens = eos if isinstance(eos, list) else [eos]
    tokens += [tokenizer.hf.eos_token_id] if tokenizer else []
    return frozenset(token for token in tokens if token is not None)


def _lengths(values: dict[str, Any], opening: int) -> Keywords:
    """`min_length` and `max_length` count an encoder-decoder's opening tokens too."""
    lengths = {}
    for end in "min", "max":
        if (name := f"{end}_new_tokens") in values:
            lengths[f"{end}_tokens"] = checked(name, values[name], Count)
        elif opening and (name := f"{end}_length") in values:
            lengths[f"{end}_tokens"] = max(checked(name, values[name], Count) - opening, 0)
    return lengths


def _beams(values: dict[str, Any]) -> Keywords:
    """With `do_sample`, transformers draws its beams at random, which is another algorithm."""
    width = checked("num_beams", values.get("num_beams", 1), Count)
    if width <= 1 or values.get("do_sample"):
        return {}
    penalty = values.get("length_penalty", 1.0)
    return {"use_beam_search": True, "best_of": width, "length_penalty": penalty}


@contextmanager
def _blaming(repository: Repository) -> Iterator[None]:
    try:
        yield
    except InvalidValue as error:
        raise LoadError(f"mend the {_FILE} of {repository}: {error}") from None
