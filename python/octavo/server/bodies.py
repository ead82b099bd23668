"""Request bodies: from bytes to checked structs, and their JSON schemas.

An explicit null counts as absent. Unknown fields are ignored, since clients send many. A known
field that we cannot honour is refused, unless it has a value that asks for nothing.
"""

import re
from collections.abc import Mapping
from dataclasses import replace
from typing import Any, ClassVar, TypeVar, get_type_hints

import msgspec
from msgspec import Struct

from octavo.core.sampling_params import SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue
from octavo.server.openai.constraints import ResponseFormat, blaming

MAX_NESTING = 64
MAX_OBJECTS = 1 << 19

Json = dict[str, Any]
B = TypeVar("B", bound="Body")

# Every field of SamplingParams is a field of a request, but for those that routes set themselves.
_SAMPLING = {
    name: annotation
    for name, annotation in get_type_hints(SamplingParams, include_extras=True).items()
    if name
    not in (
        "logprobs",
        "logits_processors",
        "detokenize",
        "output_kind",
        "structured_outputs",
        "rules",
    )
}
_CONSTRAINTS = (
    "structured_outputs",
    "guided_json",
    "guided_regex",
    "guided_choice",
    "guided_grammar",
)


class Body(Struct, kw_only=True):
    model: str | None = None

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {}
    """Each field that is refused, with the values that are let through."""

    @classmethod
    def read(cls: type[B], fields: Json) -> B:
        given = {name: value for name, value in fields.items() if value is not None}
        for name, harmless in cls.unsupported.items():
            if name in given and given[name] not in harmless:
                raise InvalidValue(f"{name} is not supported; leave it out", name)
        return _converted(given, cls)

    @classmethod
    def described(cls) -> type:
        """A type whose JSON schema is that of the body."""
        return cls


class StreamOptions(Struct):
    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, kw_only=True):
    """What completions and chat have in common."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    structured_outputs: StructuredOutputsParams | None = None
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    sampling: Any = None
    """Not sent under this name: the body's keywords of `SamplingParams`."""

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "guided_decoding_backend": ("auto", "guidance"),
        "kv_transfer_params": (),
        "logits_processors": ([],),
        "logprob_token_ids": ([],),
        "priority": (0,),
        "repetition_detection": (),
        "structural_tag": (),
        "thinking_token_budget": (),
        "truncation_side": (),
    }

    @property
    def constraint_field(self) -> str | None:
        """The one field that constrains the output."""
        given = [name for name in _CONSTRAINTS if getattr(self, name) is not None]
        if self.response_format and self.response_format.type != "text":
            given.append("response_format")
        if len(given) > 1:
            raise InvalidValue(f"{' and '.join(given)} exclude each other; keep one", given[-1])
        return given[0] if given else None

    def constraint(self) -> StructuredOutputsParams | None:
        """That field, in the form of the offline API."""
        if (name := self.constraint_field) is None:
            return None
        given = getattr(self, name)
        with blaming(name):
            if name.startswith("guided_"):
                given = StructuredOutputsParams(**{name.removeprefix("guided_"): given})
            elif name == "response_format":
                given = given.constraint()
            if self.guided_whitespace_pattern is not None:
                given = replace(given, whitespace_pattern=self.guided_whitespace_pattern)
        return given

    @classmethod
    def read(cls: type[B], fields: Json) -> B:
        given = {name: fields[name] for name in _SAMPLING if fields.get(name) is not None}
        if given.get("stop") == "":  # Some clients say "none" so.
            del given["stop"]
        checked = _converted(given, _Sampling)
        sampling = {name: value for name in given if (value := getattr(checked, name)) is not None}
        return super().read(fields | {"sampling": sampling})

    @classmethod
    def described(cls) -> type:
        own: list[Any] = [
            (field.name, field.type) if field.required else (field.name, field.type, field.default)
            for field in msgspec.structs.fields(cls)
            if field.name != "sampling"
        ]
        return msgspec.defstruct(cls.__name__, own, bases=(_Sampling,), kw_only=True)


_Sampling = msgspec.defstruct(
    "Sampling", [(name, kind, msgspec.UNSET) for name, kind in _SAMPLING.items()], kw_only=True
)


def parse_object(raw: bytes) -> Json:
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
    """Decoding holds the GIL, and millions of `[]` would take it for seconds."""
    if len(raw) <= MAX_OBJECTS:
        return False
    unescaped = raw.replace(b"\\\\", b"").replace(b'\\"', b"")
    if (strings := unescaped.count(b'"') // 2) > MAX_OBJECTS:
        return True
    syntax = b"".join(unescaped.split(b'"')[::2])
    return strings + syntax.count(b"[") + syntax.count(b"{") > MAX_OBJECTS


def _too_deep() -> InvalidValue:
    return InvalidValue(f"the request nests deeper than {MAX_NESTING} levels; flatten it")


def _converted(fields: Json, kind: type[Any]) -> Any:
    try:
        # Not strict: vLLM takes 2.0 and "2" for 2, and some clients send them.
        return msgspec.convert(fields, kind, strict=False, str_keys=True)
    except msgspec.ValidationError as error:
        named = re.search(r"`\$\.(\w+)[^`]*`$", str(error)) or re.search(r"`(\w+)`$", str(error))
        field = named[1] if named else None
        raise InvalidValue(f"{field or 'the request'} is not valid: {error}", field) from None
