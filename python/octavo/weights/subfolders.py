"""Weights that lie in folders beside a model's own, as sentence-transformers saves its modules."""

from re import Pattern

from torch import Tensor

from octavo.weights.checkpoint import Checkpoint, Files, file_names
from octavo.weights.repository import LoadError, Repository


class WithSubfolders(Checkpoint):
    """A checkpoint in which `folder/name` is the tensor `name` of the weights in `folder`."""

    def __init__(self, main: Checkpoint, repository: Repository) -> None:
        self._repository = repository
        self._by_folder = {"": main}
        self.reads = main.reads
        self.paths = main.paths  # What lies beside them comes after every layer that caches.

    def read(self, name: str, *shape: int) -> Tensor:
        folder, _, tensor = name.rpartition("/")
        return self._open(folder).read(tensor, *shape)

    def peek(self, name: str) -> Tensor | None:
        folder, _, tensor = name.rpartition("/")
        return self._open(folder).peek(tensor)

    def check_all_read(self, ignored: Pattern[str]) -> None:
        for checkpoint in self._by_folder.values():
            checkpoint.check_all_read(ignored)

    def _open(self, folder: str) -> Checkpoint:
        if folder not in self._by_folder:
            repository = self._repository
            names = [f"{folder}/{name}" for name in file_names(repository.options.load_format)]
            if (path := next(filter(None, map(repository.find, names)), None)) is None:
                raise LoadError(f"{repository} has no {' or '.join(names)}; download it")
            self._by_folder[folder] = Files(f"{repository}/{folder}", [path], "", {})
        return self._by_folder[folder]
