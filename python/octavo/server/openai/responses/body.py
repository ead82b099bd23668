"""The request body of /v1/responses."""

from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal

from msgspec import Meta, Struct, field

from octavo.core.validation import Count, InvalidValue, Positive
from octavo.server.bodies import Json
from octavo.server.chat.bodies import TurnBody
from octavo.server.constraints import Constraint, blaming
from octavo.server.openai.bodies import ResponseFormat

_Metadata = Annotated[dict[str, str], Meta(max_length=16)]


class TextFormat(Struct, omit_defaults=True):
    """The form of the answer: any text, any JSON object, or JSON that fits a schema."""

    type: Literal["text", "json_object", "json_schema"]
    name: str | None = None
    schema: Json | None = None
    strict: bool | None = None


class TextOptions(Struct):
    """The options of the answer's text."""

    format: TextFormat | None = None


class ReasoningOptions(Struct):
    """How hard the model reasons."""

    effort: str | None = None


class ResponsesBody(TurnBody, kw_only=True):
    """Items to answer, which may continue a stored response."""

    input: str | list[Json] = field(default_factory=list)
    instructions: str | None = None
    previous_response_id: str | None = None
    store: bool = True
    max_output_tokens: Positive | None = None
    tools: list[Json] = field(default_factory=list)
    tool_choice: Literal["none", "auto", "required"] | Json = "auto"
    parallel_tool_calls: bool = True
    text: TextOptions = field(default_factory=TextOptions)
    reasoning: ReasoningOptions = field(default_factory=ReasoningOptions)
    include: list[str] = field(default_factory=list)
    top_logprobs: Count = 0
    truncation: Literal["auto", "disabled"] = "disabled"
    metadata: _Metadata = field(default_factory=dict)

    unsupported: ClassVar[Mapping[str, tuple[Any, ...]]] = {
        "background": (False,),
        "context_management": ([],),
        "conversation": (),
        "moderation": (),
        "prompt": (),
    }

    @property
    def logprobs(self) -> int | None:
        wanted = self.top_logprobs or "message.output_text.logprobs" in self.include
        return self.top_logprobs if wanted else None

    def constraint(self) -> Constraint | None:
        if (form := self.text.format) is None or form.type == "text":
            return None
        if form.type == "json_schema" and form.schema is None:
            raise InvalidValue('text.format needs a "schema"', "text")
        with blaming("text"):
            return Constraint(ResponseFormat(form.type, schema=form.schema).constraint(), "text")

    def echo(self) -> Json:
        """The fields that a response repeats."""
        names = (
            "instructions previous_response_id store max_output_tokens tools tool_choice metadata "
            "parallel_tool_calls text reasoning top_logprobs truncation temperature top_p"
        )
        return {name: getattr(self, name) for name in names.split()}
