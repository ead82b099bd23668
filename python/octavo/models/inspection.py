"""Checking a model against the options, and describing it, before any weight is downloaded."""

from msgspec.structs import replace

from octavo.core.options import EngineOptions
from octavo.layers.token_types import TypedPositions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.models.config.images import why_text_only
from octavo.models.draft_heads.build import build_head, draft_repository
from octavo.models.info import ImageEncoderInfo, ModelInfo
from octavo.models.model import InputEncoder
from octavo.models.registry import is_registered
from octavo.weights.repository import LoadError, Repository


def inspect_model(options: EngineOptions) -> ModelInfo:
    """Build the model without its weights and describe it. Raises `LoadError` if it cannot run."""
    config = read_config(Repository(options.model))
    if is_registered(config) and not options.parallel.in_one_process:
        raise LoadError(
            "register_model does not reach other processes; give the family an entry point, as "
            "docs/guide/adding-a-model.md shows"
        )
    model = build_model(config, options.model)
    if model.pooling and options.drafting.speculation:
        raise LoadError("this model embeds, so there is nothing to draft; drop speculative_config")
    if speculation := options.drafting.speculation:
        build_head(model, speculation, draft_repository(options.model, speculation))
    encoders = (each for each in model.modules() if isinstance(each, InputEncoder))
    typed = (each for each in model.modules() if isinstance(each, TypedPositions))
    encoder = next((each.describe() for each in encoders), None)
    if isinstance(encoder, ImageEncoderInfo):
        encoder = replace(encoder, refusal=why_text_only(config, options))
    return ModelInfo(
        vocab_size=model.vocab_size,
        max_length=model.max_length,
        max_source_length=model.max_source_length,
        num_token_types=next((each.types for each in typed), 0),
        encoder=encoder,
        pooling=model.pooling,
    )
