"""Fixing the commits of an engine's models, before any process reads a file of theirs."""

from dataclasses import replace

from octavo.core.options import DraftingOptions, EngineOptions, FrontendOptions, ModelOptions
from octavo.weights.repository import LoadError, Repository


def pinned(options: EngineOptions) -> EngineOptions:
    """The options with each Hub revision as a commit: a branch might move while ranks load."""
    model = Repository(options.model).pinned()
    frontend, drafting = options.frontend, options.drafting
    is_separate = frontend.tokenizer not in (None, model.model) or frontend.tokenizer_revision
    if is_separate and not frontend.skip_tokenizer_init:
        tokenizer = tokenizer_repository(model, frontend)
        frontend = replace(frontend, tokenizer_revision=tokenizer.pinned().revision)
    if (draft := drafting.speculation) and draft.model:
        try:
            revision = _other_repository(model, draft.model, draft.revision).pinned().revision
        except LoadError as error:
            raise LoadError(f"the draft model {draft.model}: {error}") from None
        drafting = DraftingOptions({**(drafting.speculative_config or {}), "revision": revision})
    return replace(options, model=model, frontend=frontend, drafting=drafting)


def tokenizer_repository(model: ModelOptions, frontend: FrontendOptions) -> Repository:
    """The repository that holds the tokenizer: the model's, unless the options name another."""
    if frontend.tokenizer and frontend.tokenizer != model.model:
        other = _other_repository(model, frontend.tokenizer, frontend.tokenizer_revision)
        return replace(other, sought=("tokenizer*", "*vocab*", "*.model"))
    return Repository(replace(model, revision=frontend.tokenizer_revision or model.revision))


def _other_repository(model: ModelOptions, name: str, revision: str | None) -> Repository:
    """Another repository, with the model's download folder and its trust in remote code."""
    trust, folder = model.trust_remote_code, model.download_dir
    return Repository(ModelOptions(name, revision, trust, download_dir=folder, mmproj="none"))
