"""A query and a document as the one prompt that a cross-encoder reads."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Any

from jinja2 import TemplateError

from octavo.core.pooling_params import PoolingParams
from octavo.core.prompts import TokensPrompt
from octavo.core.validation import Count, InvalidValue, Side, check_fields
from octavo.frontend.inputs.embedding_texts import template_ending
from octavo.frontend.inputs.processors.text import encode_within
from octavo.frontend.inputs.requests import RequestFactory
from octavo.frontend.tokenization import long_texts
from octavo.models.info import ModelInfo

PairEncoder = Callable[[str, str], TokensPrompt]
_Render = Callable[[str, str], str]


@dataclass(frozen=True, kw_only=True)
class PairOptions:
    """What shapes the prompt of a pair, beside truncation."""

    max_tokens_per_query: Count = 0
    max_tokens_per_doc: Count = 0
    """The text is first cut to so many tokens, unless that is 0."""
    instruction: str | None = None
    """What makes a document a match, for a model that is told so in its template."""
    chat_template: str | None = None
    chat_template_kwargs: dict[str, Any] | None = None
    add_special_tokens: bool | None = None

    def __post_init__(self) -> None:
        check_fields(self)

    def refuse_template(self, reason: str) -> None:
        """Refuse the options that only a template could honour."""
        for name in "instruction", "chat_template", "chat_template_kwargs":
            if getattr(self, name):
                raise InvalidValue(f"{reason}; leave {name} out", name)


class PairTexts:
    """Joins pairs as sentence-transformers does: by a template, or as the tokenizer joins them."""

    def __init__(self, requests: RequestFactory, model: ModelInfo) -> None:
        assert model.pooling
        self._tokenizer = requests.tokenizer
        self._pooling = model.pooling
        self._max_length = requests.limits.max_length
        self._has_types = model.num_token_types > 1

    def shortened(self, text: str, most: int) -> str:
        """The text of at most `most` leading tokens. 0 stands for no limit."""
        tokens = self._tokens(text, most, "right") if most else []
        return self._tokenizer.decode(tokens[:most]) if len(tokens) > most else text

    def encoder(self, params: PoolingParams, options: PairOptions) -> PairEncoder:
        """The function that tokenises each pair of a call. A query is read once for all."""
        keep = params.token_limit(self._max_length)
        side = params.truncation_side or self._pooling.truncation_side
        if render := self._template(options):
            if params.truncation_side == "left":
                raise InvalidValue(
                    "this model's template must keep its start; leave truncation_side out",
                    "truncation_side",
                )
            return self._rendering(render, keep, options)
        options.refuse_template("this model has no template for pairs")
        return self._joining(keep, side, options)

    def _joining(self, keep: int | None, side: Side, options: PairOptions) -> PairEncoder:
        layout = self._layout
        if options.add_special_tokens is False:
            layout = [(token, kind) for token, kind in layout if token is None]

        def read(text: str, most: int) -> list[int]:
            if most:
                return self._tokens(text, most, "right")[:most]
            if keep:
                return self._tokens(text, keep, side)
            return encode_within(self._tokenizer, text, False, self._max_length)

        read_query = lru_cache(1)(read)

        def encode(query: str, document: str) -> TokensPrompt:
            first = read_query(self._pooling.prefix + query, options.max_tokens_per_query)
            second = read(document, options.max_tokens_per_doc)
            if keep:
                shares = _shares(len(first), len(second), _room(keep, len(layout) - 2))
                first, second = map(partial(long_texts.cut, side=side), (first, second), shares)
            texts = iter((first, second))
            runs = [(next(texts) if token is None else [token], kind) for token, kind in layout]
            prompt: TokensPrompt = {"prompt_token_ids": [t for run, _ in runs for t in run]}
            if self._has_types:
                prompt["token_type_ids"] = [kind for run, kind in runs for _ in run]
            return prompt

        return encode

    @cached_property
    def _layout(self) -> list[tuple[int | None, int]]:
        """The special tokens of a pair, with None in each text's place, and the type of each."""
        probe = self._tokenizer.original()("0", "0", return_special_tokens_mask=True)
        tokens, is_special = probe["input_ids"], probe["special_tokens_mask"]
        kinds = probe.get("token_type_ids", [0] * len(tokens))
        plain = [i for i, special in enumerate(is_special) if not special]
        starts = plain[0], plain[len(plain) // 2]
        return [
            (token if is_special[i] else None, kinds[i])
            for i, token in enumerate(tokens)
            if is_special[i] or i in starts
        ]

    def _rendering(self, render: _Render, keep: int | None, options: PairOptions) -> PairEncoder:
        tokenizer, special = self._tokenizer, bool(options.add_special_tokens)
        frame = render("<query>", "<document>")
        encode_within(tokenizer, frame, special, self._max_length)  # Refuses a vast instruction.
        if "<query>" not in frame or "<document>" not in frame:
            raise InvalidValue(
                'the template must show the messages of the roles "query" and "document"; mend it',
                "chat_template",
            )
        # The model answers after the template's ending, so truncation spares that.
        ending = template_ending(lambda text: tokenizer.encode(render("?", text), special))
        if self._pooling.conversation and not self._pooling.conversation.keeps_ending:
            ending = []
        # What no prompt has room for is dropped here, or it would be tokenised for each document.
        limits = options.max_tokens_per_query, keep and min(keep, self._max_length) + 1
        most = min(filter(None, limits), default=0)
        shortened_query = lru_cache(1)(partial(self.shortened, most=most))

        def encode(query: str, document: str) -> TokensPrompt:
            document = self.shortened(document, options.max_tokens_per_doc)
            text = render(shortened_query(query), document)
            if keep is None:
                return {
                    "prompt_token_ids": encode_within(tokenizer, text, special, self._max_length)
                }
            tokens = long_texts.first_tokens(tokenizer, text, special, min(keep, self._max_length))
            if len(tokens) > keep:
                tokens = tokens[: _room(keep, len(ending))] + ending
            return {"prompt_token_ids": tokens}

        return encode

    def _template(self, options: PairOptions) -> _Render | None:
        classes, conversation = self._pooling.classes, self._pooling.conversation
        if not (options.chat_template or conversation):
            is_qwen = classes and classes.is_qwen3_reranker
            if is_qwen and options.chat_template_kwargs:
                raise InvalidValue(
                    "this model's prompt takes only instruction; leave chat_template_kwargs out",
                    "chat_template_kwargs",
                )
            return partial(_qwen3_prompt, options.instruction) if is_qwen else None
        hf, variables = self._tokenizer.hf, dict(options.chat_template_kwargs or {})
        self._tokenizer.check_template_variables(variables)
        # vLLM's templates read the instruction as a variable, and others as the system message.
        given = {"instruction": options.instruction, "chat_template": options.chat_template}
        variables |= {name: value for name, value in given.items() if value}
        variables = (conversation.keywords if conversation else {}) | variables
        system = options.instruction or self._pooling.prefix
        in_parts = conversation is not None and conversation.format == "structured"

        def render(query: str, document: str) -> str:
            turns = [("system", system)] * bool(system) + [("query", query), ("document", document)]
            messages = [
                {"role": role, "content": [{"type": "text", "text": said}] if in_parts else said}
                for role, said in turns
            ]
            try:
                return hf.apply_chat_template(messages, **variables | {"tokenize": False})
            except (TemplateError, TypeError, ValueError) as error:
                raise InvalidValue(f"the template fails: {error}", "chat_template") from None

        return render

    def _tokens(self, text: str, most: int, side: Side) -> list[int]:
        return long_texts.kept_tokens(
            self._tokenizer, text, False, min(most, self._max_length), side
        )


def _room(keep: int, fixed: int) -> int:
    if keep <= fixed:
        raise InvalidValue(
            f"{keep} tokens leave no room beside the {fixed} that frame a pair; keep more",
            "truncate_prompt_tokens",
        )
    return keep - fixed


def _shares(first: int, second: int, room: int) -> tuple[int, int]:
    """How many tokens of two texts to keep. The longer loses tokens first."""
    shorter = min(first, second, room // 2)
    return (shorter, room - shorter) if first <= second else (room - shorter, shorter)


def _qwen3_prompt(instruction: str | None, query: str, document: str) -> str:
    """The prompt that Qwen3-Reranker was trained on. Many scripts send it ready, in two halves."""
    if query.startswith("<|im_start|>"):
        return query + document
    usual = "Given a web search query, retrieve relevant passages that answer the query"
    return (
        "<|im_start|>system\nJudge whether the Document meets the requirements based on the Query "
        'and the Instruct provided. Note that the answer can only be "yes" or "no".<|im_end|>\n'
        f"<|im_start|>user\n<Instruct>: {instruction or usual}\n<Query>: {query}\n"
        f"<Document>: {document}<|im_end|>\n<|im_start|>assistant\n<think>\n\n</think>\n\n"
    )
