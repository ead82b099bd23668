"""One chat template, and what probing it has shown."""

from collections.abc import Sequence
from functools import partial
from typing import Any

from octavo.core.options import ContentFormat
from octavo.core.validation import InvalidValue
from octavo.frontend.inputs.templates.dialect import Json
from octavo.frontend.inputs.templates.probes import USER, Prober
from octavo.frontend.inputs.templates.thinking import Thinking
from octavo.frontend.parsers.formats import HERMES, ToolFormat, ToolParserName
from octavo.frontend.parsers.reasoning import (
    ReasoningFormat,
    ReasoningParserName,
    ThinkTags,
    named_reasoning,
)
from octavo.frontend.parsers.recognition import named_format, reasoning_of_vocabulary
from octavo.frontend.tokenization.tokenizer import Tokenizer


class ChatTemplate:
    """A probed chat template, either for conversations with tools or for those without."""

    def __init__(
        self,
        tokenizer: Tokenizer,
        source: str,
        with_tools: bool,
        variables: Json | None = None,
        *,
        content: ContentFormat,
    ) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._with_tools = with_tools
        self._content = content
        tokens = set(tokenizer.added.values())
        prober = Prober(partial(self._attempt, **variables or {}), with_tools, tokens, content)
        self._needs_variables = variables is None and not prober.render([USER])
        self.dialect = prober.dialect
        self._thinking = Thinking(prober)
        self._format = prober.tool_format()
        self._reasoning = self._thinking.format or reasoning_of_vocabulary(tokens)

    def given(self, variables: Json) -> "ChatTemplate":
        """This template, probed again with a caller's variables if it renders nothing without."""
        if self._needs_variables and variables:
            return ChatTemplate(
                self._tokenizer, self._source, self._with_tools, variables, content=self._content
            )
        return self

    def tool_format(self, name: ToolParserName | None = None) -> ToolFormat | None:
        """The named format, or else the one that the model is taught. None if we do not know it."""
        return named_format(name, self._format) if name else self._format

    def reasoning_format(self, name: ReasoningParserName | None = None) -> ReasoningFormat | None:
        """The named format, or else the one that the template or the model's tokens show."""
        return named_reasoning(name) if name else self._reasoning

    def render(
        self,
        messages: Sequence[Json],
        tools: Sequence[Json] | None,
        variables: Json,
        *,
        add_generation_prompt: bool,
        continue_final_message: bool,
        calls_format: ToolFormat | None,
        reasoning: ReasoningFormat | None,
        image: str,
    ) -> str:
        """The prompt's text. Without `calls_format` or `reasoning`, the template's own apply."""
        form, tags = calls_format or self._format or HERMES, reasoning or self._thinking.format
        in_content = (
            tags if isinstance(tags, ThinkTags) and not self._thinking.closes_answers else None
        )
        try:
            prompt = self._apply(
                self.dialect.messages(messages, tools, form, in_content, image),
                tools=self.dialect.tools_variable(tools),
                add_generation_prompt=add_generation_prompt,
                continue_final_message=continue_final_message,
                **self._thinking.variables(variables),
            )
        except Exception as error:  # A template is a program, and may raise anything.
            raise InvalidValue(
                f"the chat template refused these messages: {error}", "messages"
            ) from None
        if tags and add_generation_prompt and variables.get("reasoning_effort") == "none":
            return self._thinking.ended(prompt, tags)
        return prompt

    def _apply(self, messages: list[Json], **options: Any) -> str:
        hf = self._tokenizer.hf
        return hf.apply_chat_template(
            messages, chat_template=self._source, tokenize=False, **options
        )

    def _attempt(self, messages: list[Json], **variables: Any) -> str:
        try:
            return self._apply(messages, add_generation_prompt=True, **variables)
        except Exception:
            return ""
