"""Finding a tokenizer's files, and having transformers load it from those alone."""

import codecs
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers import AutoTokenizer, PreTrainedConfig
from transformers.dynamic_module_utils import (
    get_class_from_dynamic_module,
    get_relative_import_files,
)

from octavo.core.system.files import FileError, read_text
from octavo.models.config.hf import read_config
from octavo.weights.repository import LoadError, Repository

_WHOLE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
# Without one of these, a tokenizer may well load, and give other tokens.
_DECISIVE = _WHOLE, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
_MORE = "additional_chat_templates/*.jinja", "tokenizer.*.json"
_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "emoji.json"),
    *("tokenizer.model", "tokenizer.model.v*"),
    *("spiece.model", "sentencepiece*.model", "spm*.model"),
    *("tiktoken.model", "*.tiktoken", "*.spm", "bpe.codes", "dict.txt", "entity_vocab.json"),
    *("vocab-*.json", "target_vocab.json", "word_*.json", "byte_maps.json", "*.tokenizer"),
)
_CUSTOM_VOCABULARIES = "*vocab*", "*.model"
_TEXT = ".json", ".jinja", ".txt"


def load_tokenizer(repository: Repository, slow: bool) -> Any:
    """What `AutoTokenizer` gives for the repository's commit."""
    files = tokenizer_files(repository, with_code=repository.options.trust_remote_code)
    config = _config(repository)
    try:
        with _without_marks(repository, files) as folder:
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
        for name in repository.matching(*_DECISIVE, *_VOCABULARIES, "config.json"):
            if (path := repository.find(name)) and path.suffix == ".json":
                read_text(path)
                repository.read_json(name)
        raise LoadError(
            f"cannot load the tokenizer of {repository}: {' '.join(str(error).split())}. Name "
            f"another with tokenizer=, or pass skip_tokenizer_init=True and give token ids."
        ) from None
    hf.name_or_path = str(repository)
    return hf


def tokenizer_files(repository: Repository, with_code: bool) -> dict[str, Path]:
    """The paths of a tokenizer's files by name, downloaded if need be."""
    names = [*_DECISIVE, *repository.matching(*_MORE)]
    files = {name: path for name in names if (path := repository.find(name))}
    modules = _own_modules(repository) if with_code else []
    for name in repository.matching(*_VOCABULARIES, *(_CUSTOM_VOCABULARIES if modules else ())):
        # Most tokenizers read none of these beside tokenizer.json, so a cache may lack them.
        with suppress(*([LoadError] if _WHOLE in files else [])):
            files[name] = repository.find(name) or repository.folder / name
    if modules:
        for name in repository.matching("*.py"):
            repository.find(name)
        code = [repository.folder / name for name in modules]
        code += [Path(each) for path in code for each in get_relative_import_files(path)]
        files |= {path.relative_to(repository.folder).as_posix(): path for path in code}
    return files


def _own_classes(repository: Repository) -> list[str | None]:
    """The slow and the fast class that come with the model, each as `module.Class`."""
    auto_map = (repository.read_json(_SETTINGS) or {}).get("auto_map") or []
    return auto_map.get("AutoTokenizer") or [] if isinstance(auto_map, dict) else auto_map


def _own_modules(repository: Repository) -> list[str]:
    names = (f"{each.partition('.')[0]}.py" for each in _own_classes(repository) if each)
    return [name for name in names if repository.has(name)]


def _config(repository: Repository) -> Any:
    """The config for `AutoTokenizer`, which uses it and its name to correct a wrong class."""
    config = PreTrainedConfig()
    if repository.find("config.json"):
        with suppress(LoadError):  # A tokenizer may come from a model that is unknown here.
            config = read_config(repository)
    config.name_or_path = str(repository)
    return config


def _slow_class(repository: Repository, fast: Any, folder: Path) -> Any:
    own = _own_classes(repository)
    if own and own[0] and repository.options.trust_remote_code:
        return get_class_from_dynamic_module(own[0], folder)
    raise LoadError(
        f"transformers has no slow tokenizer for {repository}, only {type(fast).__name__}; leave "
        f"tokenizer_mode out"
    )


@contextmanager
def _without_marks(repository: Repository, files: dict[str, Path]) -> Iterator[Path]:
    """The folder, or a copy without byte order marks, which transformers would take for text."""
    texts = {name: read_text(path) for name, path in files.items() if path.suffix in _TEXT}
    config = repository.folder / "config.json"
    if config.is_file() and _is_marked(config):
        texts[config.name] = read_text(config)
    if not any(_is_marked(repository.folder / name) for name in texts):
        yield repository.folder
        return
    with TemporaryDirectory() as temporary:
        copy = Path(temporary)
        for name in {*files, *texts, *repository.matching(config.name)}:
            (copy / name).parent.mkdir(exist_ok=True)
            if name in texts:
                (copy / name).write_text(texts[name], "utf-8")
            else:
                (copy / name).symlink_to((repository.folder / name).absolute())
        yield copy


def _is_marked(path: Path) -> bool:
    with path.open("rb") as file:
        return file.read(len(codecs.BOM_UTF8)) == codecs.BOM_UTF8
