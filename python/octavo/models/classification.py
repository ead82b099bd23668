"""How a model classifies: by the head that transformers gives it, or by some tokens' logits."""

from dataclasses import replace
from typing import cast

from tokenizers import Tokenizer

from octavo.core.validation import checked
from octavo.models.config.hf import HFConfig
from octavo.models.config.pooling import ClassActivation, Classes, Pooling
from octavo.models.config.sentence_transformers import CrossEncoder, plain_texts, torch_activation
from octavo.models.decoder import Decoder
from octavo.models.model import Model
from octavo.weights.repository import LoadError, Repository

_BY_PROBLEM: dict[str | None, ClassActivation] = {
    "regression": "identity",
    "multi_label_classification": "sigmoid",
}
_ACTIVATIONS: dict[str, ClassActivation] = {
    "Identity": "identity",
    "Sigmoid": "sigmoid",
    "Softmax": "softmax",
    "Tanh": "tanh",
}


def classifier_pooling(
    model: Model, config: HFConfig, repository: Repository, saved: CrossEncoder | None
) -> Pooling:
    """The pooling of a classifier. `saved` is what sentence-transformers saved with it, if any."""
    if not isinstance(model, Decoder):
        raise LoadError(
            "a classifier needs one of Octavo's own decoder-only or encoder-only families, which "
            "docs/reference/models.md lists"
        )
    saved = saved or CrossEncoder(plain_texts(repository))
    is_qwen = bool(getattr(config, "is_original_qwen3_reranker", False))
    if tokens := saved.tokens or _named_tokens(config, repository):
        head = model.token_head(tokens)
        method = None if saved.tokens else getattr(config, "method", None)
        is_log_odds = len(tokens) == 2 and method != "no_post_processing"
        count, padding = 1 if is_log_odds else len(tokens), None
    else:
        is_log_odds, count = False, config.num_labels
        head = model.classifier_head(count)
        padding = config.get_text_config().pad_token_id if model.causal else None
    names = config.id2label if config.num_labels == count else {}
    classes = Classes(
        labels=tuple(names.get(index, f"LABEL_{index}") for index in range(count)),
        activation=_activation(config, saved.activation, count),
        is_log_odds=is_log_odds,
        is_qwen3_reranker=is_qwen,
        padding=padding,
    )
    mode = "lasttoken" if model.causal else "cls"
    return replace(saved.texts, modes=(mode,), head=head, classes=classes)  # type: ignore[arg-type]


def _named_tokens(config: HFConfig, repository: Repository) -> tuple[int, ...]:
    """The ids of the tokens in `classifier_from_token`, which is vLLM's setting."""
    name = "classifier_from_token"
    if not (words := checked(name, getattr(config, name, None), list[str] | None)):
        return ()
    if (pipeline := repository.read("tokenizer.json")) is None:
        raise LoadError(f"{name} needs a tokenizer.json, which {repository} lacks; add it")
    tokens = list(map(Tokenizer.from_str(pipeline.decode("utf-8-sig")).token_to_id, words))
    if None in tokens:
        raise LoadError(f"{name} has {words[tokens.index(None)]!r}, which is no token; mend it")
    return tuple(cast(list[int], tokens))


def _activation(config: HFConfig, saved: str | None, labels: int) -> ClassActivation:
    problem, named = config.problem_type, saved
    if not (named or problem):
        older = getattr(config, "sbert_ce_default_activation_function", None)
        named = (getattr(config, "sentence_transformers", None) or {}).get("activation_fn", older)
    if named:
        return torch_activation("activation_fn", named, _ACTIVATIONS)
    return _BY_PROBLEM.get(problem, "sigmoid" if labels == 1 else "softmax")
