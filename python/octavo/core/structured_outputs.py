"""The shape that a request's output must have."""

from dataclasses import dataclass
from typing import Annotated, Any

from msgspec import Meta

from octavo.core.validation import InvalidValue, check_fields, refusing

_KINDS = "json", "json_object", "regex", "choice", "grammar"


@refusing({"structural_tag": ()})
@dataclass(frozen=True, kw_only=True)
class StructuredOutputsParams:
    """One kind of constraint. The names are vLLM's; see docs/guide/structured-output.md."""

    json: dict[str, Any] | str | None = None
    json_object: bool | None = None
    regex: str | None = None
    choice: Annotated[list[str], Meta(min_length=1)] | None = None
    grammar: str | None = None
    disable_any_whitespace: bool = False
    disable_additional_properties: bool = False
    whitespace_pattern: str | None = None

    def __post_init__(self) -> None:
        check_fields(self)
        given = [kind for kind in _KINDS if getattr(self, kind) not in (None, False)]
        if len(given) != 1:
            raise InvalidValue(
                f"structured_outputs takes exactly one of {', '.join(_KINDS)}; "
                f"it has {' and '.join(given) or 'none'}",
                "structured_outputs",
            )
        if self.disable_any_whitespace and self.whitespace_pattern is not None:
            raise InvalidValue(
                "disable_any_whitespace contradicts whitespace_pattern; drop one",
                "structured_outputs",
            )
