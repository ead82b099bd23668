"""`octavo bench latency` and `throughput`: speed on random tokens, with EOS ignored."""

import json
import random
import statistics
import time
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from octavo.cli.model_argument import MODEL_HELP, ModelTag, with_model
from octavo.cli.terminal import show
from octavo.core.options import EngineOptions, OptionGroup, option
from octavo.core.prompts import Prompt
from octavo.core.sampling_params import SamplingParams
from octavo.core.system.files import check_writable, writing
from octavo.core.validation import Count, Positive

if TYPE_CHECKING:
    from octavo.frontend.llm import LLM


@dataclass(frozen=True, kw_only=True)
class _Offline(OptionGroup):
    model_tag: ModelTag = option(None, MODEL_HELP)
    input_len: Positive = option(128, "Tokens in each prompt.")
    output_len: Positive = option(128, "Tokens to generate for each.")
    output_json: str | None = option(None, "Also save the figures to this file.")
    engine: EngineOptions = field(default_factory=EngineOptions)

    def _open(self) -> "LLM":
        from octavo.frontend.llm import LLM

        if self.output_json:
            check_writable(self.output_json)
        return LLM.from_engine_args(with_model(self.engine, self.model_tag))

    def _time(self, llm: "LLM", requests: int, output_len: int) -> float:
        """Time one batch, in seconds. Its prompts are new, so the prefix cache cannot help."""
        vocabulary = range(llm.requests.limits.vocab_size)
        prompts: list[Prompt] = [
            {"prompt_token_ids": random.choices(vocabulary, k=self.input_len)}
            for _ in range(requests)
        ]
        params = SamplingParams(
            temperature=0, max_tokens=output_len, ignore_eos=True, detokenize=False
        )
        if (length := self.input_len + self.output_len) > (limit := llm.requests.limits.max_length):
            raise ValueError(f"{length} tokens do not fit the context of {limit}; ask for fewer")
        start = time.perf_counter()
        llm.generate(prompts, params, use_tqdm=False)
        return time.perf_counter() - start

    def _report(self, figures: dict[str, float]) -> None:
        for name, value in figures.items():
            show(f"{name.replace('_', ' '):<28}{value:12.3f}")
        if self.output_json:
            with writing(self.output_json):
                Path(self.output_json).write_text(json.dumps(figures, indent=2) + "\n")


@dataclass(frozen=True, kw_only=True)
class Latency(_Offline):
    """Time one batch from start to finish, several times."""

    batch_size: Positive = option(1, "Requests in the batch.")
    num_iters_warmup: Count = option(1, "Runs before timing starts.")
    num_iters: Positive = option(5, "Timed runs.")

    def run(self) -> None:
        with self._open() as llm:
            runs = range(self.num_iters_warmup + self.num_iters)
            times = [self._time(llm, self.batch_size, self.output_len) for _ in runs]
        times = times[self.num_iters_warmup :]
        self._report(
            {
                "mean_seconds": statistics.mean(times),
                "median_seconds": statistics.median(times),
                "max_seconds": max(times),
            }
        )


@dataclass(frozen=True, kw_only=True)
class Throughput(_Offline):
    """Time many requests submitted at once."""

    num_prompts: Positive = option(32, "How many requests.")

    def run(self) -> None:
        with self._open() as llm:
            self._time(llm, 1, 1)
            seconds = self._time(llm, self.num_prompts, self.output_len)
        rate = self.num_prompts / seconds
        self._report(
            {
                "seconds": seconds,
                "requests_per_second": rate,
                "output_tokens_per_second": rate * self.output_len,
                "total_tokens_per_second": rate * (self.input_len + self.output_len),
            }
        )
