"""What each of a trainer's ranks does. Arguments: two models, and a folder for the answers."""

import sys
import time
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import distributed

from octavo import LLM, SamplingParams, StructuredOutputsParams
from octavo.engine import grammars, masks

OPTIONS = {"max_model_len": 128, "max_num_seqs": 4, "enable_sleep_mode": True}
OPTIONS["speculative_config"] = {"method": "ngram", "num_speculative_tokens": 2}


def answers(llm, prompt):
    """Unseeded samples, one of which follows a grammar."""
    digits = StructuredOutputsParams(regex="[0-9]{5}")
    each = [
        SamplingParams(n=2, logprobs=1, max_tokens=8),
        SamplingParams(structured_outputs=digits),
    ]
    outputs = llm.generate([prompt] * 2, each, use_tqdm=False)
    return repr([(s.token_ids, s.logprobs) for output in outputs for s in output.outputs])


def slow_down_grammars():
    """So far that an engine which followed the clock would go on without their sequences."""
    mask_of = grammars.PatientConstraint._mask_of
    grammars.PatientConstraint._mask_of = lambda *given: time.sleep(0.01) or mask_of(*given)
    grammars.SLOW_SECONDS = masks.PATIENCE_SECONDS = 0


def main(old, new, folder):
    distributed.init_process_group("gloo")
    rank = distributed.get_rank()
    if rank % 2:
        slow_down_grammars()
    llm = LLM(
        old,
        distributed_executor_backend="external_launcher",
        tensor_parallel_size=2,
        num_gpu_blocks_override=32 + rank,
        **OPTIONS,
    )
    assert llm.requests.limits.pages == 32 + rank // 2 * 2
    llm.sleep(2)
    distributed.all_reduce(torch.ones(1))  # The trainer's own group still works.
    llm.wake_up()
    llm.load_weights(load_file(Path(new, "model.safetensors")))
    lines = [answers(llm, f"group {rank // 2} " * 4)]
    try:
        answers(llm, f"rank {rank}")
    except ValueError as error:
        lines.append(str(error))
    lines.append(answers(llm, "again"))
    Path(folder, str(rank)).write_text("\n".join(lines))
    distributed.destroy_process_group()


if __name__ == "__main__":
    main(*sys.argv[1:])
