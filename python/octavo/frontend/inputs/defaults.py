"""A model's generation config, as the defaults of its requests."""

from typing import Any

from octavo.core.rules import Rules
from octavo.core.sampling_params import SamplingParams, against_beams
from octavo.core.validation import Count, checked
from octavo.frontend.generation_config import (
    blaming,
    eos_tokens,
    read_generation_config,
    refuse_unimplemented,
)
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.info import ModelInfo
from octavo.weights.repository import Repository

Keywords = dict[str, Any]
"""Keyword arguments of `SamplingParams`."""

_FILTERS = "top_p", "top_k", "min_p"
_SAMPLING = "temperature", *_FILTERS, "repetition_penalty", "presence_penalty", "frequency_penalty"
_BANS = "no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"


class GenerationDefaults:
    """The sampling parameters that a model's generation config sets, checked at start-up."""

    def __init__(
        self,
        model: ModelInfo,
        repository: Repository,
        tokenizer: Tokenizer | None,
        processor: InputProcessor,
    ) -> None:
        generates = model.pooling is None
        values = read_generation_config(repository) if generates else {}
        cases = {
            "no encoder": not processor.start_tokens,
            "no tokenizer": tokenizer is None,
            "speech": processor.modality == "audio",
        }
        refuse_unimplemented(repository, values, *filter(cases.get, cases))
        self.eos_tokens = eos_tokens(repository, tokenizer) if generates else frozenset()
        with blaming(repository):
            self.lengths, self._rules = _lengths(values, processor)
            self._rules |= _rules(values, processor)
            self._greedy = not checked("do_sample", values.get("do_sample", True), bool)
            self._sampling = {name: values[name] for name in _SAMPLING if name in values}
            self._sampling |= _stops(values, tokenizer)
            self._beams = _beams(values)
            for name, value in self._rules.items():
                processor.check_tokens(name, checked(name, {name: value}, Rules).tokens)
            for use_beams in False, True:
                SamplingParams(**self.fill_in({"use_beam_search": use_beams, "temperature": 1}))
            SamplingParams(**self.fill_in({}))

    def fill_in(self, given: Keywords) -> Keywords:
        """A request's keywords, with the model's defaults that do not contradict them."""
        use_beams = given.get("use_beam_search")
        if use_beams is None:
            use_beams = self._beams and not (given.get("temperature") or against_beams(given))
        own = self.lengths | (self._beams if use_beams else self._sampling)
        if "best_of" in own:
            own["best_of"] = max(own["best_of"], given.get("n", 1))
        if self._greedy and not use_beams and not _wants_samples(given):
            own["temperature"] = 0
        if given.get("detokenize") is False:
            own.pop("stop", None)
        most = (own | given).get("max_tokens", SamplingParams.max_tokens)
        if "min_tokens" in own and most is not None:
            own["min_tokens"] = min(own["min_tokens"], most)
        if rules := self._rules_for(given):
            own["rules"] = checked("rules", rules, Rules)
        return own | given

    def _rules_for(self, given: Keywords) -> dict[str, Any]:
        """The model's `Rules`, less those that the request's own keywords replace."""
        dropped = set()
        if given.get("structured_outputs") or given.get("allowed_token_ids"):
            dropped |= {*_BANS, "min_length", "forced_eos_token_id"}
        if given.get("ignore_eos"):
            dropped.add("forced_eos_token_id")
        if "min_tokens" in given:
            dropped.add("min_length")
        return {name: value for name, value in self._rules.items() if name not in dropped}


def _wants_samples(given: Keywords) -> bool:
    several = max(given.get("n") or 1, given.get("best_of") or 1) > 1
    return several or against_beams({name: given.get(name) for name in _FILTERS}) is not None


def _lengths(values: dict[str, Any], processor: InputProcessor) -> tuple[Keywords, dict[str, Any]]:
    """The length limits: as keywords, or as rules where they depend on a prompt's length."""
    lengths: Keywords = {}
    rules = {}
    # transformers generates the decoder's start tokens after the first, and counts those as new.
    start, forced = len(processor.start_tokens), len(processor.start_tokens[1:])
    for end, least in ("min", 0), ("max", 1):
        new, total = (
            checked(name, values.get(name), Count | None)
            for name in (f"{end}_new_tokens", f"{end}_length")
        )
        if processor.modality == "audio" and end == "max" and new is None:
            new = total  # Whisper's max_length does not count the prompt.
        if new is not None:
            lengths[f"{end}_tokens"] = max(new - forced, least)
        elif total and start and processor.modality != "audio":
            lengths[f"{end}_tokens"] = max(total - start, least)
        elif total:
            rules[f"{end}_length"] = total
    if "max_length" in rules:
        lengths["max_tokens"] = None
    return lengths, rules


def _rules(values: dict[str, Any], processor: InputProcessor) -> dict[str, Any]:
    rules = {name: values[name] for name in (*_BANS, "early_stopping") if values.get(name)}
    if "suppress_tokens" in rules:
        # After a prompt that leaves the task open, Whisper must be able to name one.
        tasks = checked("task_to_id", values.get("task_to_id", {}), dict[str, int]).values()
        listed = checked("suppress_tokens", rules["suppress_tokens"], list[int])
        rules["suppress_tokens"] = [token for token in listed if token >= 0 and token not in tasks]
    if (forced := values.get("forced_eos_token_id")) is not None:
        alone = isinstance(forced, list) and len(forced) == 1
        rules["forced_eos_token_id"] = forced[0] if alone else forced
    if processor.start_tokens[1:]:
        rules["forced_opening"] = len(processor.start_tokens[1:])
    return rules


def _stops(values: dict[str, Any], tokenizer: Tokenizer | None) -> Keywords:
    """The stop strings. A special token never shows in the text, so it becomes a stop token."""
    given = checked("stop_strings", values.get("stop_strings", []), str | list[str])
    strings = [given] if isinstance(given, str) else given
    if not (strings and tokenizer):
        return {}
    special = {
        text: token for token, text in tokenizer.added.items() if token in tokenizer.special_ids
    }
    stops = {
        "stop": [each for each in strings if each not in special],
        "stop_token_ids": [special[each] for each in strings if each in special],
    }
    return {name: listed for name, listed in stops.items() if listed}


def _beams(values: dict[str, Any]) -> Keywords:
    width = checked("num_beams", values.get("num_beams", 1), Count)
    if width <= 1:
        return {}
    penalty = values.get("length_penalty", 1.0)
    return {"use_beam_search": True, "best_of": width, "length_penalty": penalty}
