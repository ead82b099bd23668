"""A model's files, in a folder or on the Hugging Face Hub."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import errors, hf_hub_download

from octavo.core.options import ModelOptions


class LoadError(ValueError):
    """The model cannot be loaded. The message says why, and what to do."""


@dataclass(frozen=True)
class Repository:
    options: ModelOptions

    def __str__(self) -> str:
        return self.options.model

    def find(self, name: str) -> Path | None:
        """The local path of a file, downloaded if need be. None if the model has no such file."""
        model, folder = self.options.model, Path(self.options.model).expanduser()
        if folder.is_dir():
            return folder / name if (folder / name).is_file() else None
        try:
            path = hf_hub_download(
                model, name, revision=self.options.revision, cache_dir=self.options.download_dir
            )
        except errors.EntryNotFoundError:
            return None
        except errors.HFValidationError:
            raise LoadError(f"{model!r} is neither a folder nor a Hub id like org/name") from None
        except errors.HfHubHTTPError as error:
            raise LoadError(
                f"cannot get {name} of {model} from the Hub. Check the name and revision, and run "
                f"`hf auth login` if the model is private or gated. The Hub said: {error}"
            ) from None
        return Path(path)

    def read_json(self, name: str, kind: type = dict) -> Any:
        """An object, or an array if `kind` is `list`. None if the model has no such file."""
        if (path := self.find(name)) is None:
            return None
        try:
            content = json.loads(path.read_bytes())
        except ValueError as error:
            raise LoadError(f"{path} is not valid JSON ({error}); mend or replace it") from None
        if not isinstance(content, kind):
            wanted = "object" if kind is dict else "array"
            raise LoadError(f"{path} must hold a JSON {wanted}; mend or replace it")
        return content
