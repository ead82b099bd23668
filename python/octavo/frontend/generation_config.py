"""Reading generation_config.json. Each key that transformers reads is applied, inert or refused."""

import json
import reprlib
from collections.abc import Iterator, Set
from contextlib import contextmanager
from typing import Any

from octavo.core.validation import InvalidValue, checked, did_you_mean
from octavo.frontend.tokenization.tokenizer import Tokenizer
from octavo.models.config.hf import read_config
from octavo.weights.repository import LoadError, Repository

FILE = "generation_config.json"

# Without these a model cannot start or end an answer, so generation_config="vllm" keeps them.
_TOKENS = {
    *("eos_token_id", "decoder_start_token_id", "forced_bos_token_id"),
    *("is_multilingual", "lang_to_id", "task_to_id", "no_timestamps_token_id", "prev_sot_token_id"),
}
APPLIED = {
    *_TOKENS,
    *("max_length", "max_new_tokens", "min_length", "min_new_tokens", "forced_eos_token_id"),
    *("do_sample", "temperature", "top_k", "top_p", "min_p", "stop_strings"),
    *("repetition_penalty", "presence_penalty", "frequency_penalty"),
    *("num_beams", "length_penalty", "early_stopping"),
    *("no_repeat_ngram_size", "bad_words_ids", "suppress_tokens", "begin_suppress_tokens"),
    *("language", "task", "forced_decoder_ids"),
}
INERT = {
    # How transformers computes, and what else it returns.
    *("use_cache", "cache_implementation", "cache_config", "max_cache_len", "prefill_chunk_size"),
    *("compile_config", "disable_compile", "continuous_batching_config", "low_memory"),
    *("output_attentions", "output_hidden_states", "output_scores", "output_logits"),
    *("return_dict_in_generate", "return_token_timestamps", "alignment_heads", "num_frames"),
    *("pad_token_id", "bos_token_id", "transformers_version", "_from_model_config"),
    # transformers' speculative decoding.
    *("use_mtp", "is_assistant", "num_assistant_tokens", "num_assistant_tokens_schedule"),
    *("assistant_confidence_threshold", "assistant_early_exit", "assistant_ensemble_weight"),
    *("assistant_lookbehind", "target_lookbehind", "speculation_type"),
    *("prompt_lookup_num_tokens", "max_matching_ngram_size"),
    # These act only with a setting that is refused, or with an argument of `generate`.
    *("diversity_penalty", "max_initial_timestamp_index", "prompt_condition_type"),
    *("compression_ratio_threshold", "logprob_threshold", "force_unique_generate_call"),
    # Here, logits that are not finite are an error.
    "remove_invalid_values",
}
"""The settings that cannot change the text of an answer."""

# Settings that are refused in the case that they are listed under, each with its neutral value.
REFUSED: dict[str, dict[str, Any]] = {
    "always": {
        **dict.fromkeys(["encoder_repetition_penalty", "guidance_scale"], 1),
        **dict.fromkeys(["num_beam_groups", "num_return_sequences"], 1),
        **dict.fromkeys(["encoder_no_repeat_ngram_size", "token_healing"], 0),
        **dict.fromkeys(["exponential_decay_length_penalty", "max_time", "dola_layers"]),
        **dict.fromkeys(["sequence_bias", "constraints", "force_words_ids", "watermarking_config"]),
    },
    "sampling": {"top_h": None, "typical_p": 1, "epsilon_cutoff": 0, "eta_cutoff": 0},
    "not sampling": {"penalty_alpha": 0},
    "beams": {
        **dict.fromkeys(["do_sample", "renormalize_logits"], False),
        **dict.fromkeys(["presence_penalty", "frequency_penalty"], 0),
        "repetition_penalty": 1,
        "stop_strings": None,
    },
    "no encoder": {"forced_bos_token_id": None},
    "no tokenizer": {"stop_strings": None},
    "speech": {
        **dict.fromkeys(["return_timestamps", "condition_on_prev_tokens"], False),
        "no_speech_threshold": None,
    },
}
KNOWN = APPLIED.union(INERT, *REFUSED.values())

# transformers 4 wrote its own defaults into many a config.json.
_NOT_CHOSEN = ("max_length", 20), ("do_sample", False), ("top_k", 50)
_ALSO_IN_CONFIG = "decoder_start_token_id", "forced_decoder_ids"

# The tokens that end a reply or hand over to the tools, by a token that only that chat format has.
_END_TOKENS = {
    "<|constrain|>": ("<|call|>", "<|return|>"),  # gpt-oss
    "<|eom|>": ("<|eot|>",),  # Muse
    "<|tool_call>": ("<|tool_response>", "<turn|>"),  # Gemma 4
    "<arg_key>": ("<|observation|>",),  # GLM
}


def read_generation_config(repository: Repository) -> dict[str, Any]:
    """A model's generation settings with the options' overrides applied, and without nulls."""
    options = repository.options
    config = (repository.read_json("config.json") or {}) | (options.hf_overrides or {})
    if (saved := repository.read_json(FILE)) is None:  # Many models are older than that file.
        saved = {name: value for name, value in config.items() if (name, value) not in _NOT_CHOSEN}
        if saved.get("force_bos_token_to_be_generated"):
            saved["forced_bos_token_id"] = saved.get("bos_token_id")
    values = {name: config.get(name) for name in _ALSO_IN_CONFIG} | _without_nulls(saved)
    if options.generation_config == "vllm" and values["decoder_start_token_id"] is None:
        values.pop("forced_bos_token_id", None)  # Only an encoder-decoder needs it to start.
    kept = _TOKENS if options.generation_config == "vllm" else KNOWN
    overrides = options.override_generation_config or {}
    for name in overrides.keys() - KNOWN:
        cure = did_you_mean(name, KNOWN) or "leave it out"
        raise LoadError(f"override_generation_config: {FILE} has no setting {name}; {cure}")
    return _without_nulls({name: values[name] for name in values.keys() & kept} | overrides)


def eos_tokens(repository: Repository, tokenizer: Tokenizer | None) -> frozenset[int]:
    """The tokens that end an answer: those of the model's configs, tokenizer and chat format."""
    eos = read_generation_config(repository).get("eos_token_id")
    if eos is None:
        config = read_config(repository)
        stated = (
            getattr(each, "eos_token_id", None) for each in (config, config.get_text_config())
        )
        eos = next((each for each in stated if each is not None), None)
    with blaming(repository):
        eos = checked("eos_token_id", eos, int | list[int] | None)
    tokens = eos if isinstance(eos, list) else [eos]
    if tokenizer:
        ids = {text: token for token, text in tokenizer.added.items()}
        tokens += [tokenizer.hf.eos_token_id, *map(ids.get, end_tokens(ids.keys()))]
    return frozenset(token for token in tokens if token is not None)


def end_tokens(added: Set[str]) -> set[str]:
    """Those of a model's added tokens that end a reply, though its configs may not list them."""
    return {end for own in _END_TOKENS.keys() & added for end in _END_TOKENS[own] if end in added}


def refuse_unimplemented(repository: Repository, values: dict[str, Any], *cases: str) -> None:
    """Raise `LoadError` if a setting would change answers in a way that is not implemented.

    `cases` are the keys of `REFUSED` that apply to the model, beyond those that `values` imply.
    """
    holds = {
        "always": True,
        "sampling": values.get("do_sample") is not False,
        "not sampling": not values.get("do_sample"),
        "beams": values.get("num_beams", 1) not in (0, 1),
    }
    found = {
        name: f"{name}={reprlib.repr(values[name])}"
        + ("" if case in ("always", "sampling", "not sampling") else f" (with {case})")
        for case, settings in REFUSED.items()
        if holds.get(case, case in cases)
        for name, neutral in settings.items()
        if values.get(name, neutral) not in (neutral, [], {})
    }
    if found:
        raise LoadError(
            f"the {FILE} of {repository} sets {', '.join(found.values())}, which Octavo does not "
            f"implement. To answer without that, pass override_generation_config as "
            f'{json.dumps(dict.fromkeys(found))}, or generation_config="vllm".'
        )


@contextmanager
def blaming(repository: Repository) -> Iterator[None]:
    """Turn an `InvalidValue` into a `LoadError` that names the model's generation config."""
    try:
        yield
    except InvalidValue as error:
        raise LoadError(
            f"mend the {FILE} of {repository}, or override_generation_config: {error}"
        ) from None


def _without_nulls(values: dict[str, Any]) -> dict[str, Any]:
    return {name: value for name, value in values.items() if value is not None}
