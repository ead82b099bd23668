"""OpenAI's `response_format`, and naming the field behind a constraint that is refused."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, Literal

from msgspec import Struct

from octavo.core.structured_outputs import StructuredOutputsParams
from octavo.core.validation import InvalidValue


class JsonSchema(Struct):
    """It is enforced whether or not the request calls it `strict`."""

    schema: dict[str, Any]


class ResponseFormat(Struct):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: JsonSchema | None = None
    schema: dict[str, Any] | None = None
    """Where clients of llama.cpp put it."""

    def constraint(self) -> StructuredOutputsParams:
        schema = self.json_schema.schema if self.json_schema else self.schema
        if schema is not None:
            return StructuredOutputsParams(json=schema)
        if self.type == "json_schema":
            raise InvalidValue(
                'response_format needs "json_schema": {"schema": ...}', "response_format"
            )
        return StructuredOutputsParams(json_object=True)


@contextmanager
def blaming(field: str) -> Iterator[None]:
    """Report a bad constraint under the name that the request gave it."""
    try:
        yield
    except InvalidValue as error:
        if error.field not in ("structured_outputs", "json", "regex", "choice", "grammar"):
            raise
        raise InvalidValue(f"{field}: {error}", field) from None
