"""The model as a command's positional argument, which is another way to write `--model`."""

from dataclasses import replace
from typing import Annotated

from tyro.conf import Positional, arg

from octavo.core.options import DEFAULT_MODEL, EngineOptions
from octavo.core.validation import InvalidValue

ModelTag = Annotated[Positional[str | None], arg(metavar="MODEL")]
MODEL_HELP = "A Hugging Face model id, a folder or a GGUF file. The same as --model."


def with_model(engine: EngineOptions, tag: str | None) -> EngineOptions:
    """The options, with the model that the positional argument names, if there is one."""
    if tag is None:
        return engine
    if engine.model.model != DEFAULT_MODEL:
        refuse_two_models(tag, engine.model.model)
    return replace(engine, model=replace(engine.model, model=tag))


def refuse_two_models(tag: str | None, flag: str | None) -> None:
    if tag and flag and tag != flag:
        raise InvalidValue(f"the model is named twice, as {tag} and as --model {flag}; name one")
