"""The example of TRL's GRPO trainer, on a tiny model."""

import runpy
from pathlib import Path

import pytest
import torch

from tests import tiny

EXAMPLE = Path(__file__).parents[2] / "examples/grpo/train.py"


def low_tokens(completion_ids, **_):
    return [sum(token < 128 for token in tokens) / len(tokens) for tokens in completion_ids]


@pytest.mark.extended
def test_the_reward_rises_and_the_sampler_follows_the_trainer(talkers, tmp_path):
    example, gaps = runpy.run_path(str(EXAMPLE)), []
    rollouts = example["Rollouts"](talkers.old, dtype="float32", num_gpu_blocks_override=256)

    def compared(prompts, trainer):
        batch = rollouts(prompts, trainer)
        prompt, tokens, logprobs = (each[0] for each in batch.values())
        rows = tiny.reference_logprobs(trainer.model, prompt + tokens)[len(prompt) - 1 :]
        gaps.append((rows[range(len(tokens)), tokens] - torch.tensor(logprobs)).abs().max())
        return batch

    settings = {"max_steps": 8, "learning_rate": 0.03, "max_completion_length": 4}
    trainer = example["make_trainer"](str(talkers.old), tmp_path, compared, low_tokens, **settings)
    with rollouts.llm:
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    assert rewards[-1] > rewards[0] + 0.2
    assert len(gaps) == 8
    assert max(gaps) < 1e-4
