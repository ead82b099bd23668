"""The arguments of `octavo generate` and `octavo chat`."""

import re
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tyro.conf import Positional, arg

from octavo.cli.model_argument import MODEL_HELP, ModelTag, with_model
from octavo.core.options import DEFAULT_MODEL, EngineOptions, option
from octavo.core.sampling_params import SamplingParams
from octavo.core.system.files import reading, without_nul
from octavo.core.system.imports import importing
from octavo.core.validation import InvalidValue

if TYPE_CHECKING:
    from octavo.cli.text.answers import Answerer

_MODEL_NAME = re.compile(r"[\w.-]+/[\w.-]+(:\S+)?|\S+\.gguf", re.ASCII)


@dataclass(frozen=True, kw_only=True)
class _Answering:
    """The options that `generate` and `chat` have in common."""

    model_tag: ModelTag = option(None, MODEL_HELP)
    temperature: float | None = option(None, "0 is greedy. Default: the model's own, or 0.")
    top_p: float | None = option(None, "Sample from this much of the probability.")
    max_tokens: int | None = option(
        None, "The most tokens in an answer. Default: the model's own limit, or the context."
    )
    system_prompt: str | None = option(None, "A system message to begin with.")
    engine: EngineOptions = field(default_factory=EngineOptions)

    def _open(self, model: str | None) -> "Answerer":
        given = {name: getattr(self, name) for name in ("temperature", "top_p", "max_tokens")}
        settings = {name: value for name, value in given.items() if value is not None}
        SamplingParams(**settings)  # Refuse bad settings before the model loads.
        engine = with_model(self.engine, model)
        with importing():
            from octavo.cli.text.answers import Answerer
            from octavo.frontend.async_llm import AsyncLLM

        return Answerer(AsyncLLM.from_engine_args(engine), settings)


@dataclass(frozen=True, kw_only=True)
class Generate(_Answering):
    """Stream the answer to one prompt."""

    prompt: Annotated[Positional[str | None], arg(metavar="PROMPT")] = option(
        None, "The prompt. Default: standard input. MODEL may be left out before it."
    )
    raw: bool = option(False, "Continue the text as it is, even if the model has a chat template.")

    def run(self) -> None:
        if self.raw and self.system_prompt:
            raise InvalidValue("--raw sends no messages, so it takes no --system-prompt")
        model, prompt = self._model_and_prompt()
        answerer = self._open(model)
        with answerer.llm as llm:
            from octavo.cli.text.conversation import Conversation

            is_message = self.system_prompt or (prompt and llm.requests.tokenizer.hf.chat_template)
            if is_message and not self.raw:
                Conversation(answerer, self.system_prompt).ask(prompt)
            else:
                answerer.complete(prompt)

    def _model_and_prompt(self) -> tuple[str | None, str]:
        model = self.model_tag
        if self.prompt is not None:
            return model, self.prompt
        has_flag = self.engine.model.model != DEFAULT_MODEL
        if model is not None and (has_flag or not _looks_like_a_model(model)):
            return None, model
        with reading("standard input"):
            piped = "" if sys.stdin.isatty() else sys.stdin.read()
        if not (prompt := without_nul(piped, "standard input").removeprefix("\ufeff").strip()):
            raise InvalidValue(
                f'there is no prompt; write octavo generate {model or "MODEL"} "PROMPT", or pipe '
                f"one in"
            )
        return model, prompt.replace("\r\n", "\n")


@dataclass(frozen=True, kw_only=True)
class Chat(_Answering):
    """Talk with a model. /help lists the commands. Piped input is a message on each line."""

    save_history: bool = option(True, "Keep what you type, for the up arrow in later chats.")

    def run(self) -> None:
        answerer = self._open(self.model_tag)
        with answerer.llm as llm:
            from octavo.cli.text.conversation import Conversation
            from octavo.cli.text.session import Session

            llm.requests.chat.template(with_tools=False)  # Refuse a base model before any typing.
            Session(Conversation(answerer, self.system_prompt)).run(self.save_history)


def _looks_like_a_model(word: str) -> bool:
    """Whether a lone argument is the model. Otherwise it is a prompt for the default one."""
    if _MODEL_NAME.fullmatch(word):
        return True
    try:
        folder = Path(word)
        return bool(word) and ((folder / "config.json").is_file() or any(folder.glob("*.gguf")))
    except OSError:  # Too long for a path.
        return False
