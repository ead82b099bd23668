"""A model class for lm-evaluation-harness, registered as `octavo`. It needs the `eval` extra."""

from collections.abc import Sequence
from typing import Any

from lm_eval.api.instance import Instance
from lm_eval.api.model import TemplateLM
from lm_eval.api.registry import register_model
from lm_eval.models.utils import maybe_truncate, normalize_gen_kwargs
from lm_eval.utils import get_rolling_token_windows, make_disjoint_window

from octavo.core.options import DEFAULT_MODEL
from octavo.core.prompts import TokensPrompt
from octavo.core.sampling_params import SamplingParams
from octavo.core.validation import InvalidValue
from octavo.frontend.llm import LLM

_Pair = tuple[list[int], list[int]]
"""A context, and the continuation to score after it."""

_TOKENS_AT_ONCE = 1 << 19  # Bounds the memory of logprobs, and what an interruption loses.


@register_model("octavo")
class OctavoLM(TemplateLM):  # type: ignore[misc]
    """An `LLM` behind the harness's interface.

    `options` are those of `LLM`. The engine sizes its own batches, whatever `batch_size` is.
    """

    def __init__(
        self,
        pretrained: str = DEFAULT_MODEL,
        *,
        max_gen_toks: int = 256,
        add_bos_token: bool | None = None,
        device: str | None = None,
        batch_size: int | str | None = None,
        max_batch_size: int | None = None,
        **options: Any,
    ) -> None:
        super().__init__()
        # The harness says cuda:0 when the user says nothing.
        self.llm = LLM(pretrained, device=None if device == "cuda:0" else device, **options)
        self.tokenizer = self.llm.get_tokenizer()
        self.max_length = self.llm.requests.limits.max_length
        self.max_gen_toks = max_gen_toks
        self._add_bos = add_bos_token

    @property
    def eot_token_id(self) -> int:
        return self.tokenizer.eos_token_id

    @property
    def prefix_token_id(self) -> int:
        bos = self.tokenizer.bos_token_id
        return self.eot_token_id if bos is None else bos

    @property
    def tokenizer_name(self) -> str:
        return self.tokenizer.name_or_path.replace("/", "__")

    def apply_chat_template(
        self, chat_history: list[dict[str, str]], add_generation_prompt: bool = True
    ) -> str:
        return self.llm.requests.chat.prompt(
            chat_history,
            add_generation_prompt=add_generation_prompt,
            continue_final_message=not add_generation_prompt,
        )["prompt"]

    def tok_encode(self, string: str, add_special_tokens: bool | None = None) -> list[int]:
        if add_special_tokens is None:  # A rendered chat has its BOS already.
            begun = string.startswith(self.tokenizer.decode(self.prefix_token_id))
            add_special_tokens = not begun and self._add_bos is not False
        return self.llm.requests.tokenizer.encode(string, add_special_tokens)

    def _loglikelihood_tokens(
        self, requests: list[tuple[Any, list[int], list[int]]], disable_tqdm: bool = False
    ) -> list[tuple[float, bool]]:
        results: list[tuple[float, bool]] = []
        count = max(_TOKENS_AT_ONCE // max((len(c) + len(t) for _, c, t in requests), default=1), 1)
        for start in range(0, len(requests), count):
            batch = requests[start : start + count]
            results += self._score([request[1:] for request in batch], not disable_tqdm)
            for (key, *_), result in zip(batch, results[start:], strict=True):
                if key is not None:
                    self.cache_hook.add_partial("loglikelihood", key, result)
        return results

    def loglikelihood_rolling(
        self, requests: list[Instance], disable_tqdm: bool = False
    ) -> list[float]:
        texts = [self._windows(request.args[0]) for request in requests]
        windows = [(None, *window) for text in texts for window in text]
        scores = iter(self._loglikelihood_tokens(windows, disable_tqdm))
        return [sum((next(scores)[0] for _ in text), 0.0) for text in texts]

    def generate_until(self, requests: list[Instance], disable_tqdm: bool = False) -> list[str]:
        prompts, params = [], []
        for context, given in (request.args for request in requests):
            settings = dict(normalize_gen_kwargs(given, self.max_gen_toks))
            tokens, max_tokens = maybe_truncate(
                self.tok_encode(context) or [self.prefix_token_id],
                settings.pop("max_gen_toks"),
                self.max_length,
            )
            stop = [text for text in settings.pop("until") if text]
            settings.setdefault("temperature", float(settings.pop("do_sample")))
            prompts.append(TokensPrompt(prompt_token_ids=tokens))
            params.append(SamplingParams(**settings, max_tokens=max_tokens, stop=stop))
        outputs = self.llm.generate(prompts, params, use_tqdm=not disable_tqdm)
        return [output.outputs[0].text for output in outputs]

    def _windows(self, text: str) -> list[_Pair]:
        # The last token of a window needs a position too, where transformers gives it none.
        tokens = self.tok_encode(text)
        windows = get_rolling_token_windows(tokens, self.prefix_token_id, self.max_length - 1, 1)
        return list(map(make_disjoint_window, windows))

    def _score(self, pairs: Sequence[_Pair], use_tqdm: bool) -> list[tuple[float, bool]]:
        if (longest := max(len(target) for _, target in pairs)) >= self.max_length:
            raise InvalidValue(
                f"a continuation of {longest} tokens leaves no room for its context; "
                f"raise max_model_len from {self.max_length}"
            )
        prompts = [TokensPrompt(prompt_token_ids=(c + t)[-self.max_length :]) for c, t in pairs]
        params = SamplingParams(max_tokens=0, prompt_logprobs=0, detokenize=False)
        outputs: Any = self.llm.generate(prompts, params, use_tqdm=use_tqdm)
        results = []
        for (_, target), output in zip(pairs, outputs, strict=True):
            positions = output.prompt_logprobs[len(output.prompt_logprobs) - len(target) :]
            scores = [each[token] for each, token in zip(positions, target, strict=True)]
            results.append((sum(s.logprob for s in scores), all(s.rank == 1 for s in scores)))
        return results
