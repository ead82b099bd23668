"""Loading a tokenizer: from the cache, or else with transformers, from its files alone."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from octavo.core.system.files import FileError
from octavo.core.system.imports import importing
from octavo.frontend.tokenization.files import AnyTokenizerFiles, own_classes, tokenizer_files
from octavo.frontend.tokenization.saved import Saved, SavedTokenizer, save
from octavo.models.config.derived import code_digest, derived_entry, is_stock, may_be_customised
from octavo.models.config.hf import HFConfig, read_config
from octavo.models.config.recorded import original
from octavo.weights.repository import LoadError, Repository

_KEPT_TOKENIZERS = 16
_CODE = code_digest(__file__)


def load_tokenizer(repository: Repository, slow: bool) -> Any:
    """What `AutoTokenizer` gives for the repository's commit, or a `SavedTokenizer` of that."""
    config, options = known_config(repository), repository.options
    files = tokenizer_files(repository, with_code=options.trust_remote_code)
    load = partial(_with_transformers, repository, files, config, slow)
    # transformers corrects the class of some tokenizers by their model's name or config.
    asked = options.model, repr(options.hf_overrides), options.trust_remote_code
    entry = derived_entry("tokenizers", (_CODE, files.digests(), asked), Saved, _KEPT_TOKENIZERS)
    if slow or entry is None:
        return load()
    saved = entry.read()
    if saved and not may_be_customised():
        return SavedTokenizer(saved, load)
    hf = load()
    if saved or not (config is None or is_stock(original(config))):
        return hf
    from_these_files = files.cover(hf.vocab_files_names.values()) and files.are_unchanged()
    if from_these_files and (saved := save(hf)):
        entry.write(saved)
    return hf


def known_config(repository: Repository) -> HFConfig | None:
    """None for a GGUF file, whose pipeline must not be rebuilt by the class of its family."""
    if repository.find("config.json"):
        with suppress(LoadError):  # A tokenizer may come from a model that is unknown here.
            return read_config(repository)
    return None


def _with_transformers(
    repository: Repository, files: AnyTokenizerFiles, config: HFConfig | None, slow: bool
) -> Any:
    with importing():
        from transformers import AutoTokenizer, PreTrainedConfig

    config = PreTrainedConfig() if config is None else original(config)
    config.name_or_path = str(repository)
    try:
        with files.folder() as folder:
            hf = AutoTokenizer.from_pretrained(
                folder,
                config=config,
                cache_dir=repository.options.download_dir,
                trust_remote_code=repository.options.trust_remote_code,
            )
            if len(hf) <= len(hf.added_tokens_decoder):
                raise FileNotFoundError("it has no vocabulary")
            if slow and hf.is_fast:
                hf = _slow_class(repository, hf, folder).from_pretrained(folder)
    except (LoadError, FileError):
        raise
    except Exception as error:  # Each tokenizer library fails in its own way, and names no file.
        for name in files.contents:
            if name.endswith(".json"):
                repository.read_json(name)
        raise LoadError(
            f"cannot load the tokenizer of {repository}: {' '.join(str(error).split())}. Name "
            f"another with tokenizer=, or pass skip_tokenizer_init=True and give token ids."
        ) from None
    hf.name_or_path = str(repository)
    return hf


def _slow_class(repository: Repository, fast: Any, folder: Path) -> Any:
    from transformers.dynamic_module_utils import get_class_from_dynamic_module

    own = own_classes(repository)
    if own and own[0] and repository.options.trust_remote_code:
        return get_class_from_dynamic_module(own[0], folder)
    raise LoadError(
        f"transformers has no slow tokenizer for {repository}, only {type(fast).__name__}; leave "
        f"tokenizer_mode out"
    )
