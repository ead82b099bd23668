"""Reading and checking the fields of a prompt, in whichever form it was given."""

import hashlib
from collections.abc import Mapping
from typing import Any

from octavo.core.validation import InvalidValue, checked

Fields = Mapping[str, Any]
"""A prompt as a dictionary."""

NO_VIDEO = "video is not supported; send some of its frames as images"
NO_AUDIO = "audio is not supported here; transcribe it with a Whisper model, and send the text"

_TEXT_FIELDS = {"prompt", "prompt_token_ids", "token_type_ids", "cache_salt", "add_special_tokens"}


def fields_of(prompt: Any, modality: str | None = None, token_types: bool = False) -> Fields:
    """Any form of a prompt, as a dictionary, with only the media and types that a model takes."""
    if isinstance(prompt, str):
        return {"prompt": prompt}
    if isinstance(prompt, list | tuple):
        return {"prompt_token_ids": prompt}
    if isinstance(prompt, Mapping) and "encoder_prompt" in prompt:
        raise InvalidValue("only encoder-decoder models take encoder_prompt; use prompt", "prompt")
    if not isinstance(prompt, Mapping) or not prompt.keys() & {"prompt", "prompt_token_ids"}:
        raise InvalidValue(
            'a prompt must be a string, {"prompt": ...} or {"prompt_token_ids": [...]}', "prompt"
        )
    if unknown := prompt.keys() - _TEXT_FIELDS - {"multi_modal_data"}:
        raise InvalidValue(f"a prompt cannot have {sorted(unknown)}; leave that out", "prompt")
    if prompt.get("token_type_ids") is not None and not token_types:
        raise InvalidValue("this model has no token types; leave token_type_ids out", "prompt")
    data = prompt.get("multi_modal_data")
    if isinstance(data, Mapping) and "video" in data:
        raise InvalidValue(NO_VIDEO, "prompt")
    if isinstance(data, Mapping) and "audio" in data and modality == "image":
        raise InvalidValue(NO_AUDIO, "prompt")
    if data is not None and (not isinstance(data, Mapping) or data.keys() - {modality}):
        cure = f'multi_modal_data={{"{modality}": ...}}' if modality else "no multi_modal_data"
        raise InvalidValue(
            f"this model takes {cure}; docs/reference/models.md lists the others", "prompt"
        )
    return prompt


def salt_of(fields: Fields) -> str | None:
    """A prompt's `cache_salt` as a digest, which is short however long the salt is."""
    salt = checked("cache_salt", fields.get("cache_salt"), str | None)
    return None if salt is None else digest_of(salt.encode(errors="surrogatepass"))


def token_types_of(fields: Fields, num_types: int) -> list[int] | None:
    """A prompt's `token_type_ids`, if it has any, for a model with `num_types` types."""
    name = "token_type_ids"
    if fields.get(name) is None:
        return None
    if fields.get("prompt_token_ids") is None:
        raise InvalidValue(f"{name} needs prompt_token_ids; tokenise the text first", name)
    types = checked(name, fields[name], list[int])
    length = len(checked("prompt_token_ids", fields["prompt_token_ids"], list[int]))
    if len(types) != length:
        raise InvalidValue(
            f"{name} has {len(types)} types for {length} tokens; give one for each token", name
        )
    if (wrong := next((each for each in types if not 0 <= each < num_types), None)) is not None:
        raise InvalidValue(
            f"{name} has type {wrong}; this model's types run from 0 to {num_types - 1}", name
        )
    return types


def has_media(prompt: Any) -> bool:
    """Whether a prompt has an image or a recording."""
    return isinstance(prompt, Mapping) and any((prompt.get("multi_modal_data") or {}).values())


def attached(fields: Fields, modality: str) -> list[Any]:
    """The images or recordings of a prompt."""
    given = (fields.get("multi_modal_data") or {}).get(modality)
    several = list if modality == "audio" else list | tuple  # A recording is (samples, rate).
    return list(given) if isinstance(given, several) else [] if given is None else [given]


def digest_of(data: bytes, *about: object) -> str:
    """The SHA-256 of some bytes, together with any values that tell equal bytes apart."""
    digest = hashlib.sha256(repr(about).encode())
    digest.update(data)
    return digest.hexdigest()
