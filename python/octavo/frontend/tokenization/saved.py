"""A stand-in for a transformers tokenizer, made from what an earlier start saved of it.

transformers does not use tokenizer.json as it is: it picks a class, which rebuilds the pipeline
from several files. What is saved is the result. The stand-in then makes the same calls of the
`tokenizers` library, and renders chats with transformers' own module for that.
"""

import inspect
import sys
import threading
from collections.abc import Callable
from functools import cache
from importlib import import_module
from importlib.machinery import ModuleSpec
from importlib.util import find_spec, module_from_spec
from pathlib import Path
from typing import Any

import msgspec
import tokenizers

from octavo.models.config.derived import is_stock

_ALIAS = "_octavo_transformers"
_HARMLESS_OVERRIDES = {"__init__", "save_vocabulary"}
_RENDERED_HERE = {
    *("chat_template", "tools", "documents"),
    *("add_generation_prompt", "continue_final_message"),
}

_TEXT = " Hé\u0301llo,  WORLD 1234\n\t\u4f60\U0001f600 "
_CALL = {"type": "function", "function": {"name": "f", "arguments": {"a": None}}}
_MESSAGES = [
    {"role": "system", "content": [{"type": "text", "text": _TEXT}, {"type": "image"}]},
    {"role": "assistant", "content": "", "reasoning_content": "r", "tool_calls": [_CALL]},
    {"role": "tool", "content": _TEXT, "tool_call_id": "1", "name": None},
]
_SHOWING_ALL = "{{ [messages, tools, documents, add_generation_prompt, eos_token, own] }}"


class Saved(msgspec.Struct):
    """What the stand-in needs of a tokenizer."""

    backend: msgspec.Raw
    """The pipeline, in the form of a tokenizer.json."""
    split_special_tokens: bool
    special_tokens_map: dict[str, Any]
    all_special_ids: list[int]
    eos_token_id: int | None
    chat_template: str | dict[str, str] | None
    template_settings: set[str]
    drops_nulls: bool
    """Whether a template never sees a message's fields that are None. Releases differ."""


class SavedTokenizer:
    """The part of a transformers tokenizer that generation uses. `load` makes it for the rest."""

    def __init__(self, saved: Saved, load: Callable[[], Any]) -> None:
        self._load, self._loading, self._original = load, threading.Lock(), None
        self.backend_tokenizer = tokenizers.Tokenizer.from_buffer(bytes(saved.backend))
        self.backend_tokenizer.no_truncation()
        self.backend_tokenizer.no_padding()
        self.backend_tokenizer.encode_special_tokens = saved.split_special_tokens
        self.added_tokens_decoder = self.backend_tokenizer.get_added_tokens_decoder()
        self.special_tokens_map = saved.special_tokens_map
        self.bos_token = saved.special_tokens_map.get("bos_token")
        self.all_special_ids = saved.all_special_ids
        self.eos_token_id = saved.eos_token_id
        self.chat_template = saved.chat_template
        self.template_settings = saved.template_settings
        self._drops_nulls = saved.drops_nulls

    def original(self) -> Any:
        """The transformers tokenizer, with the chat template that this one now has."""
        with self._loading:
            hf = self._original = self._load() if self._original is None else self._original
            hf.chat_template = self.chat_template
            return hf

    def __getattr__(self, name: str) -> Any:
        return getattr(self.original(), name)

    def __len__(self) -> int:
        return self.backend_tokenizer.get_vocab_size(with_added_tokens=True)

    def encode(self, text: str, add_special_tokens: bool = True, verbose: bool = True) -> list[int]:
        # Only the form for batches lets other threads run meanwhile.
        return self.backend_tokenizer.encode_batch([text], False, add_special_tokens)[0].ids

    def decode(self, tokens: list[int], **options: Any) -> str:
        if options != {"clean_up_tokenization_spaces": False}:
            return self.original().decode(tokens, **options)
        return self.backend_tokenizer.decode(tokens, skip_special_tokens=False)

    def convert_ids_to_tokens(self, ids: int | list[int]) -> Any:
        name = self.backend_tokenizer.id_to_token
        return name(ids) if isinstance(ids, int) else list(map(name, ids))

    def convert_tokens_to_string(self, tokens: list[str]) -> str:
        decoder = self.backend_tokenizer.decoder
        return " ".join(tokens) if decoder is None else decoder.decode(tokens)

    def get_chat_template(self, chat_template: str | None = None, tools: Any = None) -> str:
        named = self.chat_template
        if not isinstance(named, dict):
            named = {"default": named} if named else {}
        elif chat_template in named:
            return named[chat_template]
        usual = "tool_use" if tools is not None and "tool_use" in named else "default"
        found = named.get(usual) if chat_template is None else chat_template
        return found or self.original().get_chat_template(chat_template, tools)

    def apply_chat_template(self, messages: Any, tokenize: bool = True, **options: Any) -> Any:
        if tokenize or not self._is_plain(messages, options):
            return self.original().apply_chat_template(messages, tokenize=tokenize, **options)
        template = self.get_chat_template(options.pop("chat_template", None), options.get("tools"))
        if self._drops_nulls:
            messages = [{k: v for k, v in each.items() if v is not None} for each in messages]
        variables = self.special_tokens_map | options
        return _renderer()(conversations=[messages], chat_template=template, **variables)[0][0]

    def _is_plain(self, messages: Any, options: dict[str, Any]) -> bool:
        """Whether transformers would do no more with these arguments than render them."""
        return (
            isinstance(messages, list)
            and len(messages) > 0
            and all(type(each) is dict for each in messages)
            and options.keys() & self.template_settings <= _RENDERED_HERE
            and not (options.get("continue_final_message") and options.get("add_generation_prompt"))
        )


def template_settings(hf: Any) -> set[str]:
    """The keywords that `apply_chat_template` takes as settings, not as a template's variables."""
    if isinstance(hf, SavedTokenizer):
        return hf.template_settings
    return set(inspect.signature(hf.apply_chat_template).parameters)


def save(hf: Any) -> Saved | None:
    """What to keep of a tokenizer, or None unless a stand-in would behave exactly as it does."""
    if not _is_only_a_pipeline(hf):
        return None
    try:
        backend = hf.backend_tokenizer
        backend.no_truncation()  # As its first `encode` would.
        backend.no_padding()
        pipeline = backend.to_str()
        shown = hf.apply_chat_template(_MESSAGES[-1:], chat_template=_SHOWING_ALL, tokenize=False)
        saved = Saved(
            backend=msgspec.Raw(pipeline),
            split_special_tokens=hf.split_special_tokens,
            special_tokens_map=hf.special_tokens_map,
            all_special_ids=hf.all_special_ids,
            eos_token_id=hf.eos_token_id,
            chat_template=hf.chat_template,
            template_settings=template_settings(hf),
            drops_nulls="'name'" not in shown,
        )
        saved = msgspec.json.decode(msgspec.json.encode(saved), type=Saved)
        copy = SavedTokenizer(saved, lambda: None)
        is_exact = copy.backend_tokenizer.to_str() == pipeline
        return saved if is_exact and _behaviour(copy) == _behaviour(hf) else None
    except Exception:  # A pipeline with parts in Python, or a transformers that is laid out anew.
        return None


def _is_only_a_pipeline(hf: Any) -> bool:
    """Whether the tokenizer's class does no more than set up the `tokenizers` library."""
    from transformers import TokenizersBackend

    if not (is_stock(hf) and isinstance(hf, TokenizersBackend)):
        return False
    classes = type(hf).__mro__
    own = {name for each in classes[: classes.index(TokenizersBackend)] for name in vars(each)}
    overrides = {name for name in own if inspect.isfunction(getattr(TokenizersBackend, name, None))}
    return overrides <= _HARMLESS_OVERRIDES


def _behaviour(hf: Any) -> list[Any]:
    """The results of each method of the stand-in, which would show a change in transformers."""
    added = {i: (token.content, token.special) for i, token in hf.added_tokens_decoder.items()}
    text = _TEXT.join(["", *(content for content, _ in list(added.values())[:8]), ""])
    ids = hf.encode(text, verbose=False)
    names = hf.convert_ids_to_tokens(ids)
    chat = {"tools": [_CALL], "documents": [{"text": _TEXT}], "add_generation_prompt": True}
    return [
        *(len(hf), added, hf.bos_token, ids, names, hf.convert_tokens_to_string(names)),
        hf.encode(text, add_special_tokens=False, verbose=False),
        hf.decode(ids, clean_up_tokenization_spaces=False),
        hf.apply_chat_template(
            _MESSAGES, chat_template=_SHOWING_ALL, tokenize=False, own=1, **chat
        ),
    ]


@cache
def _renderer() -> Callable[..., Any]:
    """transformers' function for chat templates, so that its sandbox and every rule of it apply.

    Its module needs little else. Importing it under another package's name skips the two
    `__init__.py` above it, which is where the time goes.
    """
    spec = find_spec("transformers")
    assert spec and spec.origin
    folder = Path(spec.origin).parent
    for name, path in (_ALIAS, folder), (f"{_ALIAS}.utils", folder / "utils"):
        package = ModuleSpec(name, None, is_package=True)
        package.submodule_search_locations = [str(path)]
        sys.modules.setdefault(name, module_from_spec(package))
    return import_module(f"{_ALIAS}.utils.chat_template_utils").render_jinja_template
