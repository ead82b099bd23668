"""Finding a tokenizer's files, and reading them once."""

import codecs
import hashlib
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from fnmatch import fnmatchcase
from functools import cached_property
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING

from octavo.core.system.files import reading, without_nul
from octavo.frontend.tokenization import kimi
from octavo.weights.repository import LoadError, Repository

if TYPE_CHECKING:
    from octavo.weights.gguf.file import GgufFile

_WHOLE = "tokenizer.json"
_SETTINGS = "tokenizer_config.json"
# Without one of these, a tokenizer may well load, and give other tokens.
_DECISIVE = _WHOLE, _SETTINGS, "special_tokens_map.json", "added_tokens.json", "chat_template.jinja"
_MORE = "additional_chat_templates/*.jinja", "tokenizer.*.json"
_TIKTOKEN = "tiktoken.model", "*.tiktoken"
_VOCABULARIES = (
    *("vocab.json", "vocab.txt", "merges.txt", "normalizer.json", "tekken.json", "emoji.json"),
    *("tokenizer.model", "tokenizer.model.v*"),
    *("spiece.model", "sentencepiece*.model", "spm*.model"),
    *(*_TIKTOKEN, "*.spm", "bpe.codes", "dict.txt", "entity_vocab.json"),
    *("vocab-*.json", "target_vocab.json", "word_*.json", "byte_maps.json", "*.tokenizer"),
)
_CUSTOM_VOCABULARIES = "*vocab*", "*.model"
_TEXT = ".json", ".jinja", ".txt"


class TokenizerFiles:
    """The contents of a tokenizer's files, and of config.json, as they were at the start.

    A tokenizer may be loaded from them long afterwards, when the folder has changed or gone.
    """

    def __init__(self, repository: Repository, with_code: bool) -> None:
        self._folder = repository.folder
        paths = _paths(repository, with_code)
        if config := repository.find("config.json"):
            paths[config.name] = config
        self.contents: dict[str, bytes] = {}
        for name, path in paths.items():
            with reading(path):
                self.contents[name] = path.read_bytes()

    def digests(self) -> dict[str, str]:
        return {name: hashlib.sha256(data).hexdigest() for name, data in self.contents.items()}

    def cover(self, names: Iterable[str]) -> bool:
        """Whether a file of any of these names would be among `contents`, if there were one."""
        patterns = *_DECISIVE, *_VOCABULARIES
        return all(any(fnmatchcase(name, each) for each in patterns) for name in names)

    def are_unchanged(self) -> bool:
        with suppress(OSError):
            return all((self._folder / n).read_bytes() == data for n, data in self.contents.items())
        return False

    @contextmanager
    def folder(self) -> Iterator[Path]:
        """A folder of these files, without byte order marks, which transformers takes for text."""
        unmarked = dict(self.contents)
        for name in filter(lambda name: name.endswith(_TEXT), self.contents):
            unmarked[name] = self.contents[name].removeprefix(codecs.BOM_UTF8)
            with reading(self._folder / name):
                without_nul(unmarked[name].decode(), self._folder / name)
        if unmarked == self.contents and self.are_unchanged():
            yield self._folder
            return
        with _written(unmarked) as folder:
            yield folder


class KimiTokenizerFiles(TokenizerFiles):
    """Kimi's files, which transformers gets to see only once they are converted."""

    def __init__(self, repository: Repository) -> None:
        super().__init__(repository, with_code=False)
        self._settings = repository.read_json(_SETTINGS)

    @contextmanager
    def folder(self) -> Iterator[Path]:
        others = {name: data for name, data in self.contents.items() if name != kimi.RANKS}
        with _written(others | kimi.converted(self.contents[kimi.RANKS], self._settings)) as folder:
            yield folder


class GgufTokenizerFiles:
    """Like `TokenizerFiles`, for the files that a GGUF header stands for, made on demand."""

    def __init__(self, file: "GgufFile") -> None:
        self._name, self._digest = str(file), file.header.digest
        with reading(file), file.paths[0].open("rb") as opened:
            self._header = opened.read(file.header.length)

    @cached_property
    def contents(self) -> dict[str, bytes]:
        from octavo.frontend.tokenization.gguf.files import files_in_header

        return files_in_header(self._header, self._name)

    def digests(self) -> dict[str, str]:
        return {"gguf": self._digest}

    def cover(self, names: Iterable[str]) -> bool:
        return True

    def are_unchanged(self) -> bool:
        return hashlib.sha256(self._header).hexdigest() == self._digest

    def folder(self) -> AbstractContextManager[Path]:
        return _written(self.contents)


AnyTokenizerFiles = TokenizerFiles | GgufTokenizerFiles


def tokenizer_files(repository: Repository, with_code: bool) -> AnyTokenizerFiles:
    if repository.gguf:
        return GgufTokenizerFiles(repository.gguf.file)
    if with_code or repository.has(_WHOLE) or not any(classes := own_classes(repository)):
        return TokenizerFiles(repository, with_code)
    if kimi.CLASS in classes and repository.has(kimi.RANKS):
        return KimiTokenizerFiles(repository)
    if repository.matching(*_TIKTOKEN):  # transformers would split texts by a pattern of its own.
        raise LoadError(
            f"the tokenizer of {repository} is a tiktoken file, and only the model's own code says "
            f"how it splits a text. Pass trust_remote_code=True, or name another with tokenizer=."
        )
    return TokenizerFiles(repository, with_code)


@contextmanager
def _written(contents: dict[str, bytes]) -> Iterator[Path]:
    with TemporaryDirectory() as temporary:
        for name, data in contents.items():
            Path(temporary, name).parent.mkdir(parents=True, exist_ok=True)
            Path(temporary, name).write_bytes(data)
        yield Path(temporary)


def _paths(repository: Repository, with_code: bool) -> dict[str, Path]:
    """The paths of a tokenizer's files by name, downloaded if need be."""
    names = [*_DECISIVE, *repository.matching(*_MORE)]
    files = {name: path for name in names if (path := repository.find(name))}
    modules = _own_modules(repository) if with_code else []
    for name in repository.matching(*_VOCABULARIES, *(_CUSTOM_VOCABULARIES if modules else ())):
        # Most tokenizers read none of these beside tokenizer.json, so a cache may lack them.
        with suppress(*([LoadError] if _WHOLE in files else [])):
            files[name] = repository.find(name) or repository.folder / name
    if modules:
        from transformers.dynamic_module_utils import get_relative_import_files

        for name in repository.matching("*.py"):
            repository.find(name)
        code = [repository.folder / name for name in modules]
        code += [Path(each) for path in code for each in get_relative_import_files(path)]
        files |= {path.relative_to(repository.folder).as_posix(): path for path in code}
    return files


def own_classes(repository: Repository) -> list[str | None]:
    """The slow and the fast class that come with the model, each as `module.Class`."""
    auto_map = (repository.read_json(_SETTINGS) or {}).get("auto_map") or []
    return auto_map.get("AutoTokenizer") or [] if isinstance(auto_map, dict) else auto_map


def _own_modules(repository: Repository) -> list[str]:
    names = (f"{each.partition('.')[0]}.py" for each in own_classes(repository) if each)
    return [name for name in names if repository.has(name)]
