"""Telling which kind of model `speculative_config` names, and building it if it is a head."""

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from typing import Any

from octavo.core.options import ModelOptions
from octavo.core.speculation import Speculation
from octavo.models.config.hf import read_config, unsupported
from octavo.models.decoder import Decoder, native_decoder
from octavo.models.draft_heads import gemma4
from octavo.models.draft_heads.base import DraftHead
from octavo.models.draft_heads.eagle3 import eagle3, is_eagle3, is_earlier_eagle
from octavo.models.model import Model
from octavo.weights.formats import find_quantization
from octavo.weights.repository import LoadError, Repository


def draft_repository(main: ModelOptions, speculation: Speculation) -> Repository:
    """Where the drafter's files are: the model's own, unless `speculation` names others."""
    if speculation.model is None:
        return Repository(main)
    options = replace(
        main,
        model=speculation.model,
        revision=speculation.revision,
        quantization=speculation.quantization,
        load_format="dummy" if main.load_format == "dummy" else "auto",
        runner="generate",
        hf_overrides=None,
        rope_scaling=None,
        mmproj="none",
    )
    return Repository(options)


@contextmanager
def naming_the_draft(repository: Repository) -> Iterator[None]:
    """Say in a `LoadError` that it is not about the main model."""
    try:
        yield
    except LoadError as error:
        raise LoadError(f"the draft model {repository}: {error}") from None


def build_head(target: Model, speculation: Speculation, repository: Repository) -> DraftHead | None:
    """The head that `speculation` asks for, with no weights yet. None if it asks for no head."""
    if speculation.kind == "ngram":
        return None
    if speculation.model is None:
        if repository.options.load_format == "sharded_state":
            raise LoadError(
                "a sharded checkpoint holds no multi-token-prediction head; name the original as "
                '"model" in speculative_config'
            )
        return _own_head(native_decoder(target, '"method": "mtp"'))
    with naming_the_draft(repository):
        return _separate_head(target, speculation, repository)


def _separate_head(
    target: Model, speculation: Speculation, repository: Repository
) -> DraftHead | None:
    values: dict[str, Any] = {}
    if not repository.gguf_sizes():  # No head is read from one, and its config costs a download.
        values = repository.read_json("config.json") or {}
    if (algorithm := values.get("speculators_model_type", "eagle3")) != "eagle3":
        raise unsupported("speculators_model_type", algorithm, "eagle3")
    is_assistant = values.get("model_type") in gemma4.MODEL_TYPES
    found = "mtp" if is_assistant else "eagle3" if is_eagle3(values) else None
    if found and speculation.kind not in (None, found):
        raise LoadError(f'it is a head for "method": "{found}"; name that, or leave the method out')
    name = repository.options.model.lower().rpartition("/")[2]
    by_name = "eagle3" if "eagle3" in name else None
    if not (speculation.kind or found or by_name) and is_earlier_eagle(name, values):
        raise LoadError(
            "it seems to be a head of EAGLE-1 or 2, which are not supported; choose an EAGLE-3 "
            'head, or if it is a whole model, pass "method": "draft_model"'
        )
    if (method := speculation.kind or found or by_name or "draft_model") == "draft_model":
        return None
    decoder = native_decoder(target, f'"method": "{method}"')
    if not values:
        raise LoadError("it has no config.json; name a head in safetensors or .bin files")
    if method == "eagle3":
        return eagle3(decoder, repository, values)
    config = read_config(repository)
    if not (is_assistant or decoder.own_head) and (count := _stated_heads(values)):
        raise LoadError(
            f"it has a multi-token-prediction head, but the model's own config has none; if the "
            f"model was made from it, pass hf_overrides={count}"
        )
    head = gemma4.Gemma4Assistant(decoder, config) if is_assistant else _own_head(decoder)
    head.quantization = find_quantization(config, repository)
    return head


def _stated_heads(values: dict[str, Any]) -> dict[str, Any]:
    """The part of a config.json that counts its multi-token-prediction heads, if it has any."""
    if nested := _stated_heads(text) if (text := values.get("text_config")) else None:
        return {"text_config": nested}
    keys = "num_nextn_predict_layers", "mtp_num_hidden_layers"
    return {key: values[key] for key in keys if values.get(key)}


def _own_head(target: Decoder) -> DraftHead:
    if target.own_head is None:
        raise LoadError(
            '"method": "mtp" needs a multi-token-prediction head, and the model has none. For '
            'Gemma 4, name its assistant as "model" in speculative_config; otherwise use an '
            'EAGLE-3 head, a draft model or {"method": "ngram"}.'
        )
    return target.own_head(target)
