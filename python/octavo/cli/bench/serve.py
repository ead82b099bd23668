"""`octavo bench serve`: throughput and latency of a running server, ours or another's."""

import asyncio
import json
import math
import os
import random
import sys
from collections import Counter
from dataclasses import asdict, dataclass
from importlib.util import find_spec
from itertools import accumulate, islice
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import msgspec
from msgspec import Meta

from octavo.cli.model_argument import ModelTag, refuse_two_models
from octavo.cli.terminal import show
from octavo.core.options import OptionGroup, option
from octavo.core.system.files import check_writable, json_lines, reading, writing
from octavo.core.validation import InvalidValue, Positive, Seed

if TYPE_CHECKING:
    from octavo.cli.bench.load import BenchRequest

# After a space, each is a single token in the usual vocabularies, so no tokenizer is needed.
_WORDS = (
    "time year people way day man thing world life hand part child eye place work week case point "
    "number group problem fact water room money story book word side kind head house service "
    "power game line end law car city name team idea body back face level door art war result"
)


@dataclass(frozen=True, kw_only=True)
class Serve(OptionGroup):
    """Load an OpenAI-compatible server, or TGI, with streamed requests at a set rate."""

    model_tag: ModelTag = option(None, "The server's name for the model. The same as --model.")
    backend: Literal["openai", "openai-chat", "tgi"] = option(
        "openai", "Completions, chat completions, or TGI's /generate_stream."
    )
    base_url: str = option("http://127.0.0.1:8000", "The server.")
    endpoint: str | None = option(None, "The route, if it is not the backend's usual one.")
    model: str | None = option(None, "Default: the first that the server lists.")
    api_key: str | None = option(None, "Default: $OPENAI_API_KEY.")
    num_prompts: Positive | None = option(None, "How many requests. Default: 100, or the dataset.")
    request_rate: Annotated[float, Meta(gt=0)] = option(
        math.inf, "Requests a second, arriving at random (Poisson). inf sends all at once."
    )
    max_concurrency: Positive | None = option(None, "The most requests open at once.")
    dataset_path: str | None = option(
        None, "JSON lines, each with a prompt (text or token ids) and perhaps output_tokens."
    )
    random_input_len: Positive = option(128, "Words in each prompt, at about a token each.")
    random_output_len: Positive = option(128, "Tokens to ask for.")
    random_range_ratio: Annotated[float, Meta(ge=0, lt=1)] = option(
        0.0, "Both lengths vary by up to this fraction."
    )
    ignore_eos: bool = option(True, "Ask for outputs of full length. TGI cannot do this.")
    extra_body: dict[str, Any] | None = option(None, "More fields for each request.")
    seed: Seed | None = option(None, "Default: new prompts each run, so that no cache helps.")
    timeout: Annotated[float, Meta(gt=0)] = option(600.0, "Seconds of silence that fail a request.")
    output_json: str | None = option(None, "Save the figures and each request's times here.")
    plot: str | None = option(None, "Save a plot here, as .png, .svg or .pdf.")

    def run(self) -> None:
        from octavo.cli.bench.load import LoadGenerator
        from octavo.cli.bench.report import format_table, save_plot, summarize

        refuse_two_models(self.model_tag, self.model)
        self._check_outputs()
        rng = random.Random(self.seed)
        path = self.dataset_path
        requests = self._read_requests(path) if path else self._random_requests(rng)
        starts = [0.0, *accumulate(rng.expovariate(self.request_rate) for _ in requests[1:])]
        generator = LoadGenerator(
            backend=self.backend,
            base_url=self.base_url,
            endpoint=self.endpoint,
            model=self.model_tag or self.model,
            api_key=self.api_key or os.environ.get("OPENAI_API_KEY"),
            ignore_eos=self.ignore_eos,
            extra_body=self.extra_body or {},
            timeout=self.timeout,
        )
        traces = asyncio.run(generator.run(requests, starts, self.max_concurrency or len(requests)))
        figures = summarize(traces)
        show(format_table(figures))
        if self.output_json:
            saved = figures | {"requests": [asdict(trace) for trace in traces]}
            with writing(self.output_json):
                Path(self.output_json).write_text(json.dumps(saved) + "\n")
        if self.plot and figures["completed"]:
            with writing(self.plot):
                save_plot(traces, self.plot)
        if errors := Counter(trace.error for trace in traces if trace.error):
            sys.exit("\n".join(f"{n} failed: {error!r}" for error, n in errors.most_common(5)))

    def _check_outputs(self) -> None:
        """Refuse an output that cannot be written, before a run that may be long."""
        for path in filter(None, [self.output_json, self.plot]):
            check_writable(path)
        if self.plot and not find_spec("matplotlib"):
            raise InvalidValue("--plot needs matplotlib: pip install 'octavo[plot]'")

    def _random_requests(self, rng: random.Random) -> "list[BenchRequest]":
        from octavo.cli.bench.load import BenchRequest

        def about(length: int) -> int:
            spread = int(length * self.random_range_ratio)
            return rng.randint(length - spread, length + spread)

        words = _WORDS.split()
        return [
            BenchRequest(
                " ".join(rng.choices(words, k=about(self.random_input_len))),
                about(self.random_output_len),
            )
            for _ in range(self.num_prompts or 100)
        ]

    def _read_requests(self, path: str) -> "list[BenchRequest]":
        from octavo.cli.bench.load import BenchRequest

        requests: list[BenchRequest] = []
        with reading(path), Path(path).open("rb") as file:
            for number, line in islice(json_lines(file, path), self.num_prompts):
                try:
                    request = msgspec.json.decode(line, type=BenchRequest, strict=False)
                except msgspec.DecodeError as error:
                    raise InvalidValue(f"{path}, line {number}: {error}") from None
                output_tokens = request.output_tokens or self.random_output_len
                requests.append(BenchRequest(request.prompt, output_tokens))
        if len(requests) < (self.num_prompts or 1):
            raise InvalidValue(
                f"{path} has only {len(requests)} prompts; add some, or ask for fewer"
            )
        return requests
