"""Fixing the commits of an engine's models, before any process reads a file of theirs."""

from dataclasses import replace

from octavo.core.options import DraftingOptions, EngineOptions, FrontendOptions, ModelOptions
from octavo.weights.repository import LoadError, Repository


def pinned(options: EngineOptions) -> EngineOptions:
    """With a commit for each branch or tag on the Hub, which might move while ranks load."""
    model, frontend, drafting = (
        Repository(options.model).pinned(),
        options.frontend,
        options.drafting,
    )
    is_apart = frontend.tokenizer not in (None, model.model) or frontend.tokenizer_revision
    if is_apart and not frontend.skip_tokenizer_init:
        tokenizer = tokenizer_repository(model, frontend)
        frontend = replace(frontend, tokenizer_revision=tokenizer.pinned().revision)
    if (draft := drafting.speculation) and draft.model:
        try:
            revision = _beside(model, draft.model, draft.revision).pinned().revision
        except LoadError as error:
            raise LoadError(f"the draft model {draft.model}: {error}") from None
        drafting = DraftingOptions({**(drafting.speculative_config or {}), "revision": revision})
    return replace(options, model=model, frontend=frontend, drafting=drafting)


def tokenizer_repository(model: ModelOptions, frontend: FrontendOptions) -> Repository:
    if frontend.tokenizer and frontend.tokenizer != model.model:
        return _beside(model, frontend.tokenizer, frontend.tokenizer_revision)
    return Repository(replace(model, revision=frontend.tokenizer_revision or model.revision))


def _beside(model: ModelOptions, name: str, revision: str | None) -> Repository:
    return Repository(
        ModelOptions(name, revision, model.trust_remote_code, download_dir=model.download_dir)
    )
