"""Request bodies: from bytes to checked structs, and their JSON schemas.

An explicit null counts as absent. Unknown fields are ignored, since clients send many. A known
field that we cannot honour is refused, unless it has a value that asks for nothing.
"""

import re
from typing import Any, ClassVar, TypeVar

import msgspec
from msgspec import Struct

from octavo.core.validation import InvalidValue, Priority, Unsupported, refuse_unsupported

MAX_NESTING = 64
MAX_OBJECTS = 1 << 19
REQUEST_ID = re.compile(r"[\w.:/+=@#|-]{1,128}", re.ASCII)

Json = dict[str, Any]
B = TypeVar("B", bound="Body")


class Body(Struct, kw_only=True):
    """The base of every request body."""

    model: str | None = None
    request_id: str | None = None
    priority: Priority = 0

    unsupported: ClassVar[Unsupported] = {}

    @classmethod
    def read(cls: type[B], fields: Json) -> B:
        given = {name: value for name, value in fields.items() if value is not None}
        refuse_unsupported(given, cls.unsupported)
        body = convert(given, cls)
        if body.request_id and not REQUEST_ID.fullmatch(body.request_id):  # It becomes a header.
            raise InvalidValue(
                "request_id takes up to 128 ASCII letters, digits and _.:/+=@#|-", "request_id"
            )
        return body

    @classmethod
    def schema_type(cls) -> type:
        """A type whose JSON schema is that of the body."""
        return cls


def parse_object(raw: bytes) -> Json:
    """Decode a JSON object, within the limits on its depth and its number of members."""
    if _has_too_many_objects(raw):
        raise InvalidValue(
            f"the request has over {MAX_OBJECTS} strings, arrays and objects; split it"
        )
    try:
        value = msgspec.json.decode(raw.decode("utf-8-sig"))
    except UnicodeError as error:
        raise InvalidValue(f"the request is not UTF-8 ({error}); encode it so") from None
    except msgspec.DecodeError as error:
        raise InvalidValue(f"the request is not valid JSON: {error}") from None
    except RecursionError:
        raise _too_deep() from None
    if not isinstance(value, dict):
        raise InvalidValue("the request must be a JSON object")
    level: list[Any] = [value]
    for _ in range(MAX_NESTING):
        members = (node.values() if isinstance(node, dict) else node for node in level)
        level = [member for each in members for member in each if type(member) in (dict, list)]
        if not level:
            return value
    raise _too_deep()


def _has_too_many_objects(raw: bytes) -> bool:
    """Count before decoding, which for millions of `[]` would hold the GIL for seconds."""
    if len(raw) <= MAX_OBJECTS:
        return False
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > MAX_OBJECTS:
        return True
    syntax = b"".join(unescaped.split(b'"')[::2])
    return strings + syntax.count(b"[") + syntax.count(b"{") > MAX_OBJECTS


def _too_deep() -> InvalidValue:
    return InvalidValue(f"the request nests deeper than {MAX_NESTING} levels; flatten it")


def convert(fields: Json, kind: type[Any]) -> Any:
    """The fields as a struct. An error names the top-level field that is at fault."""
    try:
        # Not strict: vLLM takes 2.0 and "2" for 2, and some clients send them.
        return msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)[^`]*`$", str(error)) or re.search(r"`(\w+)`$", str(error))
        field = named[1] if named else None
        raise InvalidValue(f"{field or 'the request'} is not valid: {error}", field) from None
