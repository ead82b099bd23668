#!/usr/bin/env python
"""Run a small random model of every generative type in the installed transformers.

Each is native, runs through the fallback, is refused, or is wrong: further than 1e-3 from
transformers' log-probabilities in float32. The exit status is 1 if any is wrong or untested.
"""

import argparse
import json
import random
import re
import sys
import tempfile
import warnings
from collections import Counter, defaultdict
from pathlib import Path
from typing import Any, NamedTuple

import torch
import transformers
from transformers.models.auto import modeling_auto

sys.path.insert(0, str(ROOT := Path(__file__).parents[2]))

from octavo import LLM, SamplingParams
from octavo.core.options import ModelOptions
from octavo.models.build import build_model
from octavo.models.config.hf import read_config
from octavo.models.fallback.model import Fallback
from octavo.weights.repository import LoadError, Repository
from tools.models.overrides import OVERRIDES, PUBLISHED_AS
from tools.models.shrink import FIRST_SPECIAL_TOKEN, small_config

PAGE = ROOT / "docs/reference/model-types.md"
TASKS = (
    "SEQ_TO_SEQ_CAUSAL_LM",
    "SPEECH_SEQ_2_SEQ",
    "MULTIMODAL_LM",
    "IMAGE_TEXT_TO_TEXT",
    "CAUSAL_LM",
)
STATUSES = "native", "fallback", "refused", "untested", "wrong"
INTRODUCTION = """\
# Model types

Every generative `model_type` of transformers {version}: {summary}.
[Models](models.md) describes the native families and the fallback.

`tools/models/sweep.py` writes this page. It shrinks each type's default config, saves a random
model, and has Octavo score and continue three texts together, in chunks. A type that runs is within
1e-3 of transformers' logprobs at every position, in float32. No images are sent, and a checkpoint's
own settings may be refused where the defaults are not.
"""
TOLERANCE = 1e-3
MAX_PARAMETERS = 150_000_000


class Result(NamedTuple):
    status: str
    detail: str = ""


def generative_types() -> dict[str, str]:
    """Each model type, with the architecture that its checkpoints usually have."""
    found: dict[str, str] = {}
    for task in TASKS:
        found = getattr(modeling_auto, f"MODEL_FOR_{task}_MAPPING_NAMES") | found
    return {kind: found[kind] for kind in sorted(found)}


def try_type(model_type: str, architecture: str) -> Result:
    with tempfile.TemporaryDirectory() as folder:
        try:
            config = small_config(model_type, **OVERRIDES.get(model_type, {}))
        except Exception as error:
            with torch.device("meta"):  # The full size can only show a refusal.
                outcome = built(folder, model_type, architecture, None)
            return outcome if is_final(outcome) else Result("untested", f"{error!r:.400}")
        if is_final(outcome := built(folder, model_type, architecture, config)):
            return outcome
        if model_type == "whisper":
            return Result("native", "not compared here, as it takes no text")
        try:
            model = random_model(getattr(transformers, architecture), config)
            model.save_pretrained(folder)
            logprobs_of(model, [3, 4], [5])
        except Exception as error:
            return Result("untested", f"{error!r:.300}")
        try:
            gap = largest_gap(folder, model)
        except LoadError as error:
            return Result("refused", reason_of(error).replace(folder, "its checkpoint"))
        except Exception as error:
            return Result("wrong", f"{error!r:.300}")
    return outcome if gap < TOLERANCE else Result("wrong", f"off by {gap:.2g}")


def built(folder: str, model_type: str, architecture: str, config: Any) -> Result:
    """What Octavo makes of a config alone, or of the type's defaults."""
    values = json.loads(config.to_json_string()) if config else OVERRIDES.get(model_type, {})
    architecture = PUBLISHED_AS.get(model_type, architecture)
    Path(folder, "config.json").write_text(
        json.dumps(values | {"model_type": model_type, "architectures": [architecture]})
    )
    options = ModelOptions(folder, runner="generate")
    try:
        model = build_model(read_config(Repository(options)), options)
    except LoadError as error:
        return Result("refused", reason_of(error))
    return Result("fallback" if isinstance(model, Fallback) else "native")


def is_final(outcome: Result) -> bool:
    """Whether an outcome is a refusal that a badly shrunken config cannot have caused."""
    return outcome.status == "refused" and not re.match(
        "transformers r|it fails in", outcome.detail
    )


def random_model(kind: Any, config: Any) -> Any:
    """A model whose every weight matters: none keeps the ones or zeros that it starts with."""
    with torch.device("meta"):
        if (size := kind(config).num_parameters()) > MAX_PARAMETERS:
            raise ValueError(f"{size:,} parameters")
    torch.manual_seed(0)
    model = kind._from_config(config, attn_implementation="eager", dtype=torch.float32).eval()
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            spread = 0.6 * max(tensor.shape[1:]) ** -0.5 if tensor.dim() > 1 else 0.2
            if tensor.dim() == 1 and tensor.any():  # Some families divide a scale by its start.
                spread *= tensor.abs().mean()
            tensor.add_(torch.randn_like(tensor) * spread)
    return model


def logprobs_of(
    model: Any, prompt: list[int], output: list[int], source: list[int] | None = None
) -> torch.Tensor:
    """transformers' log-softmax after each token."""
    inputs = {"input_ids": torch.tensor([prompt + output])}
    if source is not None:
        inputs = {"input_ids": torch.tensor([source]), "decoder_input_ids": inputs["input_ids"]}
    with torch.no_grad():
        logits = model(**inputs, use_cache=False).logits
    return logits[0].double().log_softmax(-1)


def largest_gap(folder: str, model: Any) -> float:
    """Score and continue three prompts together, in chunks, and compare every position."""
    rng = random.Random(0)
    prompts = [rng.choices(range(10, FIRST_SPECIAL_TOKEN), k=length) for length in (41, 1, 19)]
    params = SamplingParams(seed=0, logprobs=2, prompt_logprobs=2, max_tokens=4, ignore_eos=True)
    options = {
        "limit_mm_per_prompt": {"image": 0},
        "max_num_batched_tokens": 24,
        "max_num_seqs": 4,
        "num_gpu_blocks_override": 64,
    }
    with LLM(folder, dtype="float32", skip_tokenizer_init=True, max_model_len=64, **options) as llm:
        inputs = [{"prompt_token_ids": each} for each in prompts]
        outputs = llm.generate(inputs, params, use_tqdm=False)
    gaps = []
    for output in outputs:
        sample = output.outputs[0]
        expected = logprobs_of(
            model, output.prompt_token_ids, sample.token_ids, output.encoder_prompt_token_ids
        )
        for row, entries in zip(
            expected[:-1], output.prompt_logprobs[1:] + sample.logprobs, strict=True
        ):
            gaps += [abs(entry.logprob - row[token]) for token, entry in entries.items()]
    return torch.stack(gaps).max().item()


def reason_of(error: LoadError) -> str:
    """A refusal's cause, without its preamble and its cure."""
    cause = str(error).rpartition("transformers fallback: ")[2]
    cause = re.split(r"\. (?:docs/|Octavo supports|The checkpoint)", cause)[0]
    return re.sub(r"^transformers raised \w+\(.(.*).\)$", r"it fails in transformers: \1", cause)


def render(results: dict[str, Result]) -> str:
    """The docs' page: the types that run, and then the others by their reason."""
    groups: dict[Result, list[str]] = defaultdict(list)
    for name, result in results.items():
        groups[result].append(f"`{name}`")
    counts = Counter(result.status for result in results.values())
    summary = ", ".join(f"{counts[status]} {status}" for status in STATUSES)
    rows = [
        f"| {result.status} | {result.detail} | {', '.join(groups[result])} |"
        for result in sorted(groups, key=lambda each: (STATUSES.index(each.status), each.detail))
    ]
    introduction = INTRODUCTION.format(version=transformers.__version__, summary=summary)
    return "\n".join([introduction, "| Outcome | Why | `model_type` |", "|---|---|---|", *rows, ""])


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "types", nargs="*", help="model types; without any, all, and write the page"
    )
    chosen, types = parser.parse_args().types, generative_types()
    if unknown := [name for name in chosen if name not in types]:
        parser.error(f"transformers has no generative model type {unknown[0]}")
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    transformers.logging.disable_progress_bar()
    warnings.simplefilter("ignore")
    results = {}
    for name in chosen or types:
        results[name] = result = try_type(name, types[name])
        print(f"{name:28} {result.status:9} {result.detail}", flush=True)
    if not chosen:
        PAGE.write_text(render(results))
    sys.exit(any(each.status in ("wrong", "untested") for each in results.values()))


if __name__ == "__main__":
    main()
