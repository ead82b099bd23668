"""Bodies in multipart/form-data, as files are uploaded."""

from typing import Any

from octavo.core.validation import InvalidValue
from octavo.server.bodies import Json

_MAX_PARTS = 64


def parse_form(raw: bytes, content_type: str) -> Json:
    """A form's fields: bytes for files, else text, and a list for a name like `include[]`."""
    from python_multipart import create_form_parser

    parts: list[tuple[bytes, Any]] = []

    def add(name: bytes | None, value: Any) -> None:
        parts.append((name or b"", value))
        if len(parts) > _MAX_PARTS:
            raise ValueError(f"it has over {_MAX_PARTS} parts")

    if not content_type.lower().startswith("multipart/form-data"):
        raise InvalidValue("the request must be multipart/form-data, as `curl -F` sends it")
    fields: Json = {}
    try:
        parser = create_form_parser(
            {"Content-Type": content_type.encode("latin-1")},
            lambda field: add(field.field_name, (field.value or b"").decode()),
            lambda file: add(file.field_name, file.file_object.getvalue()),  # type: ignore[union-attr]
            config={"MAX_MEMORY_FILE_SIZE": len(raw)},
        )
        parser.write(raw)
        parser.finalize()
        for name, value in parts:
            if name.endswith(b"[]"):
                fields.setdefault(name.decode(), []).append(value)
            elif value != "":
                fields[name.decode()] = value
    except ValueError as error:
        raise InvalidValue(f"the request is not a valid form: {error}") from None
    return {name.removesuffix("[]"): value for name, value in fields.items()}
