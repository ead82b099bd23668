"""The files that transformers would have for the tokenizer of a GGUF file."""

import json
from typing import Any

from octavo.frontend.tokenization.gguf.pipeline import build_pipeline
from octavo.weights.gguf.header import whole_metadata
from octavo.weights.repository import LoadError, as_load_error

_TEMPLATE = "tokenizer.chat_template"


def files_in_header(header: bytes, name: str) -> dict[str, bytes]:
    """The files' contents by name, from the bytes of the header of the file `name`."""
    with as_load_error():
        metadata = whole_metadata(header, name)
    try:
        pipeline, roles = build_pipeline(metadata, name)
    except LoadError:
        raise
    except Exception as error:  # The library raises nothing more specific.
        raise LoadError(
            f"the vocabulary of {name} is damaged ({error!r:.200}). Name the original model's "
            f"tokenizer with tokenizer=."
        ) from None
    bos = roles.get("bos_token")
    templates = _chat_templates(metadata, bos if pipeline.encode("").tokens[:1] == [bos] else None)
    settings = {"tokenizer_class": "TokenizersBackend", **roles, "chat_template": templates}
    texts = {"tokenizer.json": pipeline.to_str(), "tokenizer_config.json": json.dumps(settings)}
    return {file: text.encode() for file, text in texts.items()}


def _chat_templates(metadata: dict[str, Any], bos: str | None) -> Any:
    """One template, or a list of named ones. `bos` is the token that starts a text, if one does.

    llama.cpp puts that before a chat too, so some files have it taken out of their templates.
    """

    def opened(template: str) -> str:
        lacks_bos = bos and bos not in template and "bos_token" not in template
        return "{{ bos_token }}" + template if lacks_bos else template

    named = {
        key.removeprefix(_TEMPLATE).removeprefix(".") or "default": opened(str(template))
        for key, template in metadata.items()
        if template and (key == _TEMPLATE or key.startswith(f"{_TEMPLATE}."))
    }
    if named.keys() <= {"default"}:
        return named.get("default")
    return [{"name": name, "template": each} for name, each in named.items()]
