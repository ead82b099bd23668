"""Prompts to requests. Whatever can be refused is refused here, before any work starts."""

import random
from bisect import bisect_right
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from msgspec import structs

from octavo.core.lora_request import LoRARequest
from octavo.core.messages import Beams, EncoderInput, MultiModalItem, Request, Sampling
from octavo.core.options import EngineOptions
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import SamplingParams
from octavo.core.step import Limits
from octavo.core.validation import InvalidValue, Priority, PromptTooLong, checked
from octavo.frontend.grammars.compiler import GrammarCompiler
from octavo.frontend.grammars.lark import grammar_of
from octavo.frontend.inputs.chat import Chat
from octavo.frontend.inputs.defaults import GenerationDefaults
from octavo.frontend.inputs.processors.text import InputProcessor
from octavo.frontend.inputs.resume_points import resume_points
from octavo.frontend.parsers.parser import ReplySyntax
from octavo.frontend.parsers.stop_strings import StopStrings
from octavo.frontend.tokenization.tokenizer import Tokenizer

MAX_BAD_WORDS_CHARACTERS = 1 << 16


class CheckedParams(NamedTuple):
    """A checked copy of a user's `SamplingParams`, and what is derived from them."""

    params: SamplingParams
    sampling: Sampling
    grammar: str | None
    stops: StopStrings
    clamp: bool = False
    """Whether to lower a `max_tokens` that the KV cache can never hold, and not refuse it."""


@dataclass(frozen=True)
class PreparedRequest:
    """A request for the engine, and what the frontend keeps to build its outputs."""

    request: Request
    params: SamplingParams
    prompt: str | None
    tokenizer: Tokenizer | None
    """None if no text is wanted."""
    stops: StopStrings = field(default_factory=StopStrings)
    markers: frozenset[int] = frozenset()
    """Special tokens that stay in the text, for a parser to find."""
    syntax: ReplySyntax | None = None
    """The syntax of a chat's reply, so that stop strings do not match in its reasoning."""
    encoder_prompt: str | None = None
    encoder_tokens: list[int] | None = None
    lora_request: LoRARequest | None = None


class RequestFactory:
    """Makes generation requests that fit one model and its engine's limits."""

    def __init__(
        self,
        options: EngineOptions,
        limits: Limits,
        tokenizer: Tokenizer | None,
        processor: InputProcessor,
        grammars: GrammarCompiler,
        defaults: GenerationDefaults,
    ) -> None:
        self.limits = limits
        self.processor = processor
        self.chat = Chat(processor, options.frontend.chat_template_content_format)
        self._tokenizer = tokenizer
        self._grammars = grammars
        self._max_logprobs = min(options.frontend.max_logprobs, limits.vocab_size)
        self._logprobs_mode = options.training.logprobs_mode
        self._random = random.Random(options.frontend.seed)
        self.defaults = defaults
        self._takes_callbacks = options.parallel.in_one_process
        self._takes_priorities = options.batch.scheduling_policy == "priority"
        self._cache_tokens = self._tokens_in(limits.pages)

    @property
    def tokenizer(self) -> Tokenizer:
        return self.processor.tokenizer

    def text_of(self, tokens: list[int]) -> str | None:
        """The decoded tokens, or None if there is no tokenizer."""
        return self._tokenizer.decode(tokens) if self._tokenizer else None

    def default_params(self) -> SamplingParams:
        return SamplingParams(**self.defaults.fill_in({}))

    def check_params(self, params: SamplingParams | None, tenant: int = 0) -> CheckedParams:
        """Check and translate parameters once, for any number of prompts.

        Tenants share no compiled grammar, or one could tell by the time which another has used.
        """
        if self.limits.embedding_size:
            raise InvalidValue(
                'this model pools and does not generate; if it has a head, pass runner="generate"',
                "model",
            )
        if not isinstance(params, SamplingParams | None):
            raise InvalidValue(f"expected SamplingParams, not {type(params).__name__}")
        params = params.clone() if params else self.default_params()
        stops = StopStrings(params.stop or ())
        return CheckedParams(params, self._sampling(params), self._grammar(params, tenant), stops)

    def prepare(
        self, request_id: str, prompt: Prompt, given: CheckedParams | SamplingParams | None
    ) -> PreparedRequest:
        """Tokenise and check a prompt. Raises `InvalidValue` if the engine could not run it."""
        given = given if isinstance(given, CheckedParams) else self.check_params(given)
        params, sampling, grammar, stops, clamp = given
        content = self.processor.process(
            prompt, params.truncate_prompt_tokens, params.truncation_side
        )
        self._check_spans(content.media)
        beams = Beams(params.candidates, params.length_penalty) if params.use_beam_search else None
        request = Request(
            id=request_id,
            prompt=content.tokens,
            max_tokens=self._max_tokens(len(content.tokens), content.source, params, clamp),
            sampling=sampling,
            seeds=self._seeds(params),
            cache_salt=content.cache_salt,
            media=content.media,
            source=content.source,
            grammar=grammar,
            beams=beams,
            resume_points=self._resume_points(content.tokens),
        )
        tokenizer = self.tokenizer if params.stop else self._tokenizer
        return PreparedRequest(
            request,
            params,
            content.text,
            tokenizer if params.detokenize else None,
            stops,
            encoder_prompt=content.source_text,
            encoder_tokens=content.source_tokens,
        )

    def prioritise(self, prepared: PreparedRequest, priority: int) -> PreparedRequest:
        """The request with a priority. Any but 0 needs the scheduling policy that honours it."""
        if not (priority := checked("priority", priority, Priority | None) or 0):
            return prepared
        if not self._takes_priorities:
            raise InvalidValue(
                'priority needs scheduling_policy="priority"; set that, or leave it out', "priority"
            )
        return replace(prepared, request=structs.replace(prepared.request, priority=priority))

    def _resume_points(self, tokens: list[int]) -> tuple[int, ...]:
        if not (self.limits.state_slots or self.limits.has_landmarks):
            return ()
        end_of_turn = self.defaults.eos_tokens
        special = self._tokenizer.special_ids if self._tokenizer else end_of_turn
        return resume_points(tokens, special, end_of_turn)

    def _tokens_in(self, pages: int) -> int:
        """The most tokens of one sequence that so many pages can cache."""
        lengths = range(1, self.limits.max_length + 1)
        return bisect_right(lengths, pages, key=self.limits.peak_pages)

    def _check_spans(self, media: tuple[MultiModalItem, ...]) -> None:
        longest = max((len(span) for each in media for span in each.spans), default=0)
        if longest > self.limits.max_step_tokens:
            raise InvalidValue(
                f"this model takes an image's {longest} tokens in one step, which has room for "
                f"{self.limits.max_step_tokens}; raise max_num_batched_tokens",
                "prompt",
            )

    def _max_tokens(
        self, prompt: int, source: EncoderInput | None, params: SamplingParams, clamp: bool
    ) -> int:
        """How many tokens to generate at most. The end of the context cuts an answer short."""
        limit, cached = self.limits.max_length, self._cache_tokens
        if source:
            cached = self._tokens_in(self.limits.pages - self.limits.source_pages(source.length))
        least = 0 if params.max_tokens == 0 else max(params.min_tokens, 1)
        if prompt + least > limit:
            raise PromptTooLong(
                limit,
                f"the prompt has {prompt} tokens and the output at least {least}, and "
                f"max_model_len is {limit}; shorten the prompt, or set truncate_prompt_tokens",
                length=prompt,
            )
        # The last token is sampled but never cached.
        room = max(cached + 1 - prompt, least)
        wanted = room if params.max_tokens is None else params.max_tokens
        if params.max_tokens is None and params.rules:
            wanted = params.rules.room(prompt, wanted)
        max_tokens = min(wanted, limit - prompt, room if clamp else limit)
        if prompt + max(max_tokens - 1, 0) > cached:
            beside = f" beside the encoder's {source.length}" if source else ""
            raise PromptTooLong(
                cached + 1,
                f"a prompt of {prompt} tokens with {max_tokens} more can never fit the KV cache, "
                f"which holds {cached} tokens{beside}; ask for less, or raise "
                f"kv_cache_memory_bytes",
                "prompt" if prompt > cached else "max_tokens",
                prompt,
            )
        return max_tokens

    def _sampling(self, params: SamplingParams) -> Sampling:
        for name in "logprobs", "prompt_logprobs":
            if (getattr(params, name) or 0) > self._max_logprobs:
                raise InvalidValue(
                    f"{name}={getattr(params, name)} is over the limit of {self._max_logprobs}; "
                    f"ask for fewer, or raise max_logprobs",
                    name,
                )
        for name in "stop_token_ids", "logit_bias", "allowed_token_ids":
            self.processor.check_tokens(name, getattr(params, name) or ())
        self.processor.check_tokens("rules", params.rules.tokens if params.rules else ())
        if params.logits_processors and not self._takes_callbacks:
            raise InvalidValue(
                "logits_processors cannot reach a sampler in another process; use logit_bias, "
                "allowed_token_ids, bad_words or structured_outputs",
                "logits_processors",
            )
        eos = () if params.ignore_eos else self.defaults.eos_tokens
        stop_tokens = [*(params.stop_token_ids or ()), *eos]
        logprobs = params.logprobs
        # Beams and the best of several samples are ranked by the model's own logprobs.
        is_ranked = params.use_beam_search or params.candidates > params.n
        if params.use_beam_search:  # Enough to fill every beam, even if each stop token is there.
            enough = min(params.candidates + len(stop_tokens), self.limits.vocab_size)
            logprobs = max(logprobs or 0, enough)
        elif params.candidates > params.n:
            logprobs = logprobs or 0
        return Sampling(
            temperature=params.temperature,
            min_p=params.min_p,
            top_k=min(max(params.top_k, 0), self.limits.vocab_size),
            top_p=max(params.top_p, 1e-30),  # Smaller would round to zero, which keeps no token.
            repetition_penalty=params.repetition_penalty,
            presence_penalty=params.presence_penalty,
            frequency_penalty=params.frequency_penalty,
            logprobs=logprobs,
            prompt_logprobs=params.prompt_logprobs,
            min_tokens=params.min_tokens,
            stop_tokens=frozenset(t for t in stop_tokens if 0 <= t < self.limits.vocab_size),
            logit_bias=params.logit_bias or {},
            allowed_tokens=params.allowed_token_ids,
            bad_words=self._bad_word_tokens(params.bad_words or []),
            processors=params.logits_processors or [],
            rules=params.rules,
            logprobs_mode="raw_logprobs" if is_ranked or logprobs is None else self._logprobs_mode,
        )

    def _grammar(self, params: SamplingParams, tenant: int) -> str | None:
        if params.structured_outputs is None:
            return None
        if self._tokenizer is None:
            raise InvalidValue(
                "structured_outputs needs a tokenizer; drop skip_tokenizer_init",
                "structured_outputs",
            )
        grammar = grammar_of(params.structured_outputs)
        if tenant:  # Every cache of grammars is keyed by their text.
            grammar += f"\n// tenant {tenant}"
        self._grammars.check(grammar)
        return grammar

    def _bad_word_tokens(self, words: list[str]) -> list[list[int]]:
        """Each word's tokens, at the start of a text and after a space."""
        if (size := sum(map(len, words))) > MAX_BAD_WORDS_CHARACTERS:
            raise InvalidValue(
                f"bad_words has {size} characters in all, over the limit of "
                f"{MAX_BAD_WORDS_CHARACTERS}; send fewer",
                "bad_words",
            )
        texts = [space + (word.lstrip() or word) for word in words for space in ("", " ")]
        encoded = [self.tokenizer.encode(text, add_special_tokens=False) for text in texts]
        self.processor.check_tokens("bad_words", [token for each in encoded for token in each])
        return [each for each in encoded if each]

    def _seeds(self, params: SamplingParams) -> tuple[int, ...]:
        first = self._random.getrandbits(63) if params.seed in (None, -1) else params.seed
        samples = params.n if params.use_beam_search else params.candidates
        return tuple((first + index) % 2**63 for index in range(samples))
