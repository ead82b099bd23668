"""The request fields that completions and chat completions have in common."""

from dataclasses import replace
from typing import Any, ClassVar, Literal, get_type_hints

import msgspec
from msgspec import Struct

from octavo.core.sampling_params import UNSUPPORTED, SamplingParams
from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue, Unsupported, refuse_unsupported
from octavo.server.bodies import B, Body, Json, convert
from octavo.server.constraints import Constraint, blaming
from octavo.server.generation import GenerationOptions
from octavo.server.service import Service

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


class JsonSchema(Struct):
    """A JSON schema, which is enforced whether or not the request calls it `strict`."""

    schema: dict[str, Any]


class ResponseFormat(Struct):
    """The form of the answer: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None
    """Where clients of llama.cpp put the schema."""

    def constraint(self) -> StructuredOutputsParams:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is not None:
            return StructuredOutputsParams(json=schema)
        if self.type == "json_schema":
            raise InvalidValue(
                'response_format needs "json_schema": {"schema": ...}', "response_format"
            )
        return StructuredOutputsParams(json_object=True)


class StreamOptions(Struct):
    """Whether a stream ends with its usage, and whether every chunk has the usage so far."""

    include_usage: bool | None = None
    continuous_usage_stats: bool | None = None


class GenerationBody(Body, kw_only=True):
    """The base of the bodies that generate text."""

    stream: bool = False
    stream_options: StreamOptions | None = None
    cache_salt: str | None = None
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool | None = None
    structured_outputs: StructuredOutputsParams | None = None
    response_format: ResponseFormat | None = None
    guided_json: Json | str | None = None
    guided_regex: str | None = None
    guided_choice: list[str] | None = None
    guided_grammar: str | None = None
    guided_whitespace_pattern: str | None = None
    sampling: Any = None
    """Not sent under this name: the body's keywords of `SamplingParams`."""

    unsupported: ClassVar[Unsupported] = {
        **UNSUPPORTED,
        "ec_transfer_params": (),
        "guided_decoding_backend": ("auto", "guidance"),
        "kv_transfer_params": (),
        "logits_processors": ([],),
        "return_weight_versions": (False,),
        "structural_tag": (),
        "vllm_xargs": ({},),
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

    def constraint(self) -> Constraint | None:
        """What `constraint_field` asks for, whichever spelling the request used."""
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
        return Constraint(given, name)

    def names_tokens_by_id(self, service: Service) -> bool:
        asked = self.return_tokens_as_token_ids
        return service.options.return_tokens_as_token_ids if asked is None else asked

    def options(self, service: Service) -> GenerationOptions:
        service.llm.streams.check_engine()  # Without an engine, no field is to blame.
        if self.stream_options and not self.stream:
            raise InvalidValue("stream_options needs stream=true", "stream_options")
        return GenerationOptions(service, self.sampling, self.stream, self.cache_salt)

    @classmethod
    def read(cls: type[B], fields: Json) -> B:
        if isinstance(constraint := fields.get("structured_outputs"), dict):
            refuse_unsupported(constraint, {"structural_tag": ()})
        given = {name: fields[name] for name in _SAMPLING if fields.get(name) is not None}
        if given.get("stop") == "":  # Some clients send this for "no stop strings".
            del given["stop"]
        checked = convert(given, _Sampling)
        sampling = {name: value for name in given if (value := getattr(checked, name)) is not None}
        return super().read(fields | {"sampling": sampling})

    @classmethod
    def schema_type(cls) -> type:
        own: list[Any] = [
            (field.name, field.type) if field.required else (field.name, field.type, field.default)
            for field in msgspec.structs.fields(cls)
            if field.name != "sampling"
        ]
        return msgspec.defstruct(cls.__name__, own, bases=(_Sampling,), kw_only=True)


_Sampling = msgspec.defstruct(
    "Sampling", [(name, kind, msgspec.UNSET) for name, kind in _SAMPLING.items()], kw_only=True
)
