"""The state that all requests share."""

import reprlib
import time
from typing import Any

from jinja2 import TemplateSyntaxError

from octavo.core.messages import Adapter
from octavo.core.system.files import read_text
from octavo.core.validation import InvalidValue
from octavo.frontend.async_llm import AsyncLLM
from octavo.server.options import ApiOptions
from octavo.server.threads import ThreadPool


class Service:
    """The served model, with its names, adapters, limits and thread pools."""

    def __init__(self, llm: AsyncLLM, model: str, options: ApiOptions, capacity: int) -> None:
        self.llm = llm
        self.model = model
        self.names = options.served_model_name or (model,)
        self.options = options
        self.started = int(time.time())
        self.capacity = capacity
        """The most sequences that may be open, that is, running or waiting."""
        self.open_sequences = 0
        # Large bodies and outputs queue among themselves, so that no small one waits behind them.
        self.small_pool = ThreadPool(4, "octavo-prepare")
        self.large_pool = ThreadPool(1, "octavo-prepare-large")
        # A new grammar may take seconds, which would hold up either of those pools.
        self.grammar_pool = ThreadPool(4, "octavo-prepare-grammar")
        # Decoding a photograph or a recording may take as long.
        self.media_pool = ThreadPool(4, "octavo-prepare-media")
        if options.chat_template is not None:
            set_chat_template(llm.requests.tokenizer.hf, options.chat_template)
        llm.requests.chat.probe()
        self.adapters: dict[str, Adapter] = {}
        if options.enable_lora_routes and not llm.requests.limits.lora_slots:
            raise InvalidValue("--enable-lora-routes needs --enable-lora")
        for each in options.adapters():
            self.add_adapter(each.name, llm.adapters.find(each.path))

    def add_adapter(self, name: str, adapter: Adapter, replace: bool = False) -> None:
        if name in self.names or (name in self.adapters and not replace):
            raise InvalidValue(
                f"the name {reprlib.repr(name)} is taken; choose another", "lora_name"
            )
        self.adapters[name] = adapter


def set_chat_template(tokenizer: Any, given: str) -> None:
    """Use the template that `given` holds or names, and refuse one that does not compile."""
    inline = "{{" in given or "{%" in given
    tokenizer.chat_template = given if inline else read_text(given)
    try:
        tokenizer.apply_chat_template([{"role": "user", "content": "?"}], tokenize=False)
    except TemplateSyntaxError as error:
        name = "chat_template" if inline else given
        raise InvalidValue(f"{name}, line {error.lineno}: {error.message}") from None
    except Exception:  # The template compiles, and is free to refuse this conversation.
        return
