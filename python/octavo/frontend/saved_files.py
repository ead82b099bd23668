"""What a sharded checkpoint holds besides weights: a model's settings, as it was launched."""

import json
from contextlib import suppress

from octavo.core.options import EngineOptions
from octavo.frontend import generation_config
from octavo.frontend.pinning import tokenizer_repository
from octavo.frontend.tokenization.files import tokenizer_files
from octavo.models.config import sentence_transformers
from octavo.models.config.hf import read_config, resolve_dtype
from octavo.weights.formats import SIDE_FILES
from octavo.weights.repository import LoadError, Repository

_SETTINGS = "config.json", generation_config.FILE, *SIDE_FILES
_MEDIA_SETTINGS = "processor_config.json", "preprocessor_config.json", "chat_template.json"


def saved_files(options: EngineOptions) -> dict[str, bytes]:
    """The files' contents by name. Only those that loading reads: a folder may hold anything."""
    repository = Repository(options.model)
    names = [*_SETTINGS, *sentence_transformers.file_names(repository)]
    # Loading has fetched those of these that it needs.
    needed = (n for n in _MEDIA_SETTINGS if repository.gguf or (repository.folder / n).is_file())
    contents = {name: repository.read(name) for name in repository.matching(*names, *needed)}
    files = {name: data for name, data in contents.items() if data is not None}
    with suppress(*([LoadError] if options.frontend.skip_tokenizer_init else [])):
        source = tokenizer_repository(options.model, options.frontend)
        files = tokenizer_files(source, with_code=True).contents | files
    return files | {name: text.encode() for name, text in _overridden(repository).items()}


def _overridden(repository: Repository) -> dict[str, str]:
    """The files that options changed at launch, written anew."""
    options, config, files = repository.options, read_config(repository), {}
    # Weights are stored in the 16-bit type that they ran in, and must not be rounded to the other.
    dtype = resolve_dtype(config, options.dtype)
    retyped = dtype.itemsize == 2 and dtype != resolve_dtype(config, "auto")
    if retyped or options.hf_overrides or options.rope_scaling is not None:
        config.dtype = dtype if retyped else config.dtype
        files["config.json"] = config.to_json_string()
    # transformers leaves the settings of generation out of a config.json that it writes.
    if files or options.override_generation_config or options.generation_config != "auto":
        values = generation_config.read_generation_config(repository)
        files[generation_config.FILE] = json.dumps(values, indent=2, sort_keys=True)
    return files
