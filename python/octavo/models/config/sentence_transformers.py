"""Reading what sentence-transformers saves. Each setting is applied, harmless or refused."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any, Literal, NamedTuple, TypeVar, cast, get_args

import msgspec
from msgspec import Struct, field

from octavo import ops
from octavo.core.validation import Count, Positive
from octavo.models.config.hf import unsupported
from octavo.models.config.pooling import Conversation, DenseSpec, Pooling, PoolingMode
from octavo.weights.repository import LoadError, Repository

T = TypeVar("T")

_MODULES = "Transformer", "Pooling", "Dense", "Normalize"
_CROSS_ENCODERS = ("Transformer",), ("Transformer", "LogitScore")
_MODES = get_args(PoolingMode)
_FAMILIES = "bert", "roberta", "distilbert", "camembert", "albert", "xlm-roberta", "xlnet"
_TEXT_FILES = [f"sentence_{family}_config.json" for family in _FAMILIES]
_MODEL_FILE = "config_sentence_transformers.json"
# Older files have a flag for each mode, and mean them in this order.
_FLAGS = "cls_token", "max_tokens", "mean_tokens", "mean_sqrt_len_tokens", "weightedmean_tokens"
_MODE_OF_FLAG = dict(zip((*_FLAGS, "lasttoken"), _MODES, strict=True))
_ACTIVATIONS: dict[str, ops.Activation] = {
    "GELU": "gelu",
    "Identity": "identity",
    "ReLU": "relu",
    "SiLU": "silu",
    "Tanh": "tanh",
}


class _Strict(Struct, forbid_unknown_fields=True):
    """Settings that refuse unknown keys and wrong types. A field of type `Any` has no effect."""


class _Module(Struct):
    """An entry of modules.json."""

    type: str
    path: str

    @property
    def kind(self) -> str:
        # A class from elsewhere is the model's own code, whatever it is called.
        is_library = self.type.startswith("sentence_transformers.")
        return self.type.rpartition(".")[2] if is_library else self.type

    @property
    def config_file(self) -> str:
        return f"{self.path}/config.json"

    @property
    def in_subfolder(self) -> bool:
        return bool(self.path) and ".." not in self.path and self.path[0] != "/"


class _Modality(_Strict):
    method: Literal["forward"] = "forward"
    method_output_name: str | None = None
    format: Literal["auto", "flat", "structured"] = "auto"


class _Modalities(Struct):
    """The settings by kind of input. Those of images and audio are skipped, as none is embedded."""

    text: _Modality | None = None
    message: _Modality | None = None


class _Tokenizing(_Strict):
    max_length: Positive | None = None
    padding: Any = None
    truncation: Any = None


class _Processing(_Strict):
    text: _Tokenizing = field(default_factory=_Tokenizing)
    common: _Tokenizing = field(default_factory=_Tokenizing)
    chat_template: dict[str, Any] = {}
    audio: Any = None
    image: Any = None
    video: Any = None


class _TokenizerKeywords(_Strict):
    model_max_length: Positive | None = None
    padding_side: Any = None
    trust_remote_code: Any = None


class _ModelKeywords(_Strict):
    attn_implementation: Any = None
    dtype: Any = None
    torch_dtype: Any = None
    trust_remote_code: Any = None


class TransformerSettings(_Strict):
    """The settings of the `Transformer` module, in sentence_bert_config.json or the like."""

    max_seq_length: Positive | None = None
    do_lower_case: bool = False
    transformer_task: Literal["feature-extraction"] = "feature-extraction"
    module_output_name: Literal["token_embeddings"] = "token_embeddings"
    modality_config: _Modalities = field(default_factory=_Modalities)
    processing_kwargs: _Processing | None = None
    processor_kwargs: _TokenizerKeywords | None = None
    tokenizer_args: _TokenizerKeywords | None = None
    model_kwargs: _ModelKeywords | None = None
    model_args: _ModelKeywords | None = None
    config_kwargs: _ModelKeywords | None = None
    config_args: _ModelKeywords | None = None
    tokenizer_name_or_path: None = None
    backend: Any = None
    unpad_inputs: Any = None
    # Only `encode_query` and `encode_document` read these.
    query_length: Any = None
    document_length: Any = None
    query_expansion: Any = None


class _ScoringTransformerSettings(TransformerSettings):
    """The same, for a cross-encoder."""

    transformer_task: Literal["sequence-classification", "text-generation"] = "text-generation"  # type: ignore[assignment]
    module_output_name: Literal["scores", "causal_logits"] = "scores"  # type: ignore[assignment]


class LogitScoreSettings(_Strict):
    """The config.json of a `LogitScore` module."""

    true_token_id: Count
    false_token_id: Count | None = None
    module_input_name: Literal["causal_logits"] = "causal_logits"


class PoolingSettings(_Strict):
    """The config.json of a `Pooling` module."""

    pooling_mode: str | list[str] | None = None
    include_prompt: bool = True
    embedding_dimension: Any = None
    word_embedding_dimension: Any = None


class DenseSettings(_Strict):
    """The config.json of a `Dense` module."""

    out_features: Positive
    bias: bool = True
    activation_function: str = "torch.nn.Tanh"
    use_residual: bool = False
    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None
    in_features: Any = None  # The weight's shape is checked against the previous module instead.


class NormalizeSettings(_Strict):
    """The config.json of a `Normalize` module."""

    module_input_name: Literal["sentence_embedding"] = "sentence_embedding"
    module_output_name: Literal["sentence_embedding"] | None = None


class ModelSettings(Struct):
    """config_sentence_transformers.json. Unknown keys are skipped, as the library skips them."""

    model_type: Literal["SentenceTransformer", "CrossEncoder"] = "SentenceTransformer"
    prompts: dict[str, str | None] | None = None
    default_prompt_name: str | None = None
    truncate_dim: Positive | None = None
    similarity_fn_name: Any = None
    activation_fn: str | None = None


class CrossEncoder(NamedTuple):
    """What is saved of a model that scores pairs. Its config.json has the rest."""

    texts: Pooling
    """Only the settings for texts count."""
    activation: str | None = None
    tokens: tuple[int, ...] = ()
    """If it scores by logits: the token for "no", if it has one, and that for "yes"."""


def read_pooling(repository: Repository) -> Pooling | CrossEncoder | None:
    """The model's settings, or None if sentence-transformers did not save it."""
    if (modules := _read_modules(repository)) is None:
        return None
    model = _read(repository, _MODEL_FILE, ModelSettings)
    if modules and modules[0].path not in ("", "."):
        raise unsupported("the Transformer's path", modules[0].path, "the model's own folder")
    if model.model_type == "CrossEncoder":
        return _cross_encoder(repository, modules, model)
    _check_modules(modules)
    values = _required_config(repository, modules[1])
    flagged = [
        mode for flag, mode in _MODE_OF_FLAG.items() if values.pop(f"pooling_mode_{flag}", 0)
    ]
    pooling = _converted(repository, modules[1].config_file, values, PoolingSettings)
    named = pooling.pooling_mode or flagged or "mean"
    modes = (named,) if isinstance(named, str) else tuple(named)
    for mode in modes:
        if mode not in _MODES:
            raise unsupported("pooling_mode", mode, ", ".join(_MODES))
    if normalize := modules[-1].kind == "Normalize":
        _read(repository, modules[-1].config_file, NormalizeSettings)
    texts = _texts(repository, model, TransformerSettings, "last_hidden_state")
    if texts.prefix and not pooling.include_prompt and not texts.conversation:
        raise unsupported("include_prompt", False, "true, where there is a default prompt")
    return replace(
        texts,
        modes=cast(tuple[PoolingMode, ...], modes),
        head=tuple(_dense(repository, each) for each in modules if each.kind == "Dense"),
        normalize=normalize,
        dimensions=model.truncate_dim,
    )


def plain_texts(repository: Repository) -> Pooling:
    """The settings for texts that the tokenizer has by itself."""
    tokenizer = repository.read_json("tokenizer_config.json") or {}
    side = "left" if tokenizer.get("truncation_side") == "left" else "right"
    return Pooling((), max_length=tokenizer.get("model_max_length"), truncation_side=side)  # type: ignore[arg-type]


def torch_activation(setting: str, path: str, known: Mapping[str, T]) -> T:
    """Our name for the class of torch.nn that a setting names."""
    package, _, function = path.rpartition(".")
    if not package.startswith("torch.") or function not in known:
        raise unsupported(setting, path, f"torch.nn's {', '.join(known)}")
    return known[function]


def _cross_encoder(
    repository: Repository, modules: list[_Module], model: ModelSettings
) -> CrossEncoder:
    if (kinds := tuple(each.kind for each in modules)) not in _CROSS_ENCODERS:
        raise unsupported(
            "a CrossEncoder's modules.json", kinds, "Transformer, then any LogitScore"
        )
    tokens: tuple[int | None, ...] = ()
    for module in modules[1:]:
        values = _required_config(repository, module)
        score = _converted(repository, module.config_file, values, LogitScoreSettings)
        tokens = score.false_token_id, score.true_token_id
    texts = _texts(repository, model, _ScoringTransformerSettings, "logits")
    return CrossEncoder(texts, model.activation_fn, tuple(t for t in tokens if t is not None))


def _texts(
    repository: Repository, model: ModelSettings, kind: type[TransformerSettings], output: str
) -> Pooling:
    """The settings for texts, of a model whose next module takes the transformer's `output`."""
    text = _read(repository, next(filter(repository.has, _TEXT_FILES), _TEXT_FILES[0]), kind)
    for modality in filter(None, (text.modality_config.text, text.modality_config.message)):
        if modality.method_output_name not in (None, output):
            raise unsupported("method_output_name", modality.method_output_name, output)
    prompts, chosen = model.prompts or {}, model.default_prompt_name
    if chosen not in (None, "query", "document", *prompts):
        raise LoadError(f"{_MODEL_FILE} of {repository} has no prompt {chosen!r}; mend it")
    plain = plain_texts(repository)
    return replace(
        plain,
        max_length=_max_length(text) or plain.max_length,
        lower_case=text.do_lower_case,
        prefix=prompts.get(chosen or "") or "",
        conversation=_conversation(text),
    )


def file_names(repository: Repository) -> list[str]:
    """The files that `read_pooling` may read."""
    modules = _read_modules(repository) or []
    configs = [each.config_file for each in modules if each.in_subfolder]
    return ["modules.json", _MODEL_FILE, *_TEXT_FILES, *configs] if modules else []


def _read_modules(repository: Repository) -> list[_Module] | None:
    listed = repository.read_json("modules.json", list)
    return None if listed is None else _converted(repository, "modules.json", listed, list[_Module])


def _check_modules(modules: list[_Module]) -> None:
    kinds = tuple(each.kind for each in modules)
    for kind in kinds:
        if kind not in _MODULES:
            raise unsupported("the modules.json type", kind, ", ".join(_MODULES))
    expected = "Transformer", "Pooling", *["Dense"] * kinds.count("Dense")
    if kinds not in (expected, (*expected, "Normalize")):
        raise unsupported("the modules.json order", kinds, ", ".join(_MODULES))


def _required_config(repository: Repository, module: _Module) -> dict[str, Any]:
    if (values := repository.read_json(module.config_file)) is None:
        raise LoadError(f"{repository} has a modules.json but no {module.config_file}; download it")
    return values


def _dense(repository: Repository, module: _Module) -> DenseSpec:
    if not module.in_subfolder:
        raise unsupported("the Dense module's path", module.path, "a folder inside the model's")
    values = _required_config(repository, module)
    dense = _converted(repository, module.config_file, values, DenseSettings)
    return DenseSpec(
        name=f"{module.path}/linear",
        outputs=dense.out_features,
        bias=dense.bias,
        activation=torch_activation("activation_function", dense.activation_function, _ACTIVATIONS),
        residual=f"{module.path}/residual" if dense.use_residual else None,
    )


def _max_length(text: TransformerSettings) -> int | None:
    processing = text.processing_kwargs or _Processing()
    keywords = text.tokenizer_args or text.processor_kwargs or _TokenizerKeywords()
    return (
        processing.chat_template.get("max_length")
        or processing.common.max_length
        or processing.text.max_length
        or keywords.model_max_length
        or text.max_seq_length
    )


def _conversation(text: TransformerSettings) -> Conversation | None:
    if (message := text.modality_config.message) is None:
        return None
    given = (text.processing_kwargs or _Processing()).chat_template
    keywords = {
        key: value for key, value in given.items() if key not in _Tokenizing.__struct_fields__
    }
    restores = bool(keywords.pop("restore_suffix", True))
    return Conversation(message.format, keywords, restores)


def _read(repository: Repository, name: str, kind: type[T]) -> T:
    return _converted(repository, name, repository.read_json(name) or {}, kind)


def _converted(repository: Repository, name: str, values: Any, kind: type[T]) -> T:
    try:
        return msgspec.convert(values, kind)
    except msgspec.ValidationError as error:
        raise LoadError(
            f"{name} of {repository} has a setting that Octavo does not implement ({error}). To "
            f"run without it, remove it from a copy of the model."
        ) from None
