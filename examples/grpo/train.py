"""Teaches a model to answer in figures, not words, with TRL's GRPO trainer and Octavo's rollouts.

It needs `pip install trl`, and takes a few minutes on a CPU.
"""

import argparse
import tempfile

import torch
from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from octavo import LLM, SamplingParams

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
SUMS = ["3 plus 4", "9 minus 2", "6 times 5", "half of 8"]


class Rollouts:
    """TRL's `rollout_func`: it gives the engine the trainer's weights, and then samples."""

    def __init__(self, model, **options):
        self.llm = LLM(model, logprobs_mode="processed_logprobs", **options)

    def __call__(self, prompts, trainer):
        self.llm.load_weights(trainer.model.named_parameters())
        params = SamplingParams(
            temperature=trainer.args.temperature,
            max_tokens=trainer.args.max_completion_length,
            logprobs=0,
            detokenize=False,
        )
        outputs = self.llm.chat(prompts, params, use_tqdm=False)  # TRL has repeated each prompt.
        samples = [output.outputs[0] for output in outputs]
        return {
            "prompt_ids": [output.prompt_token_ids for output in outputs],
            "completion_ids": [sample.token_ids for sample in samples],
            "logprobs": [logprobs_of(sample) for sample in samples],
        }


def logprobs_of(sample):
    pairs = zip(sample.token_ids, sample.logprobs, strict=True)
    return [by_token[token].logprob for token, by_token in pairs]


def figures(completions, **_):
    """The share of each answer's characters that are digits."""
    texts = [message["content"] for (message,) in completions]
    return [sum(map(str.isdigit, text)) / max(len(text), 1) for text in texts]


def make_trainer(model, folder, rollouts, reward=figures, **settings):
    system = {"role": "system", "content": "Answer."}
    prompts = [[system, {"role": "user", "content": f"What is {each}?"}] for each in SUMS]
    defaults = {
        "max_steps": 10,
        "per_device_train_batch_size": 16,
        "num_generations": 4,
        "max_completion_length": 6,
        "learning_rate": 3e-5,
        "model_init_kwargs": {"dtype": torch.float32},
        "bf16": False,
        "gradient_checkpointing": False,
        "use_cpu": not torch.cuda.is_available(),
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
    }
    return GRPOTrainer(
        model,
        reward_funcs=reward,
        args=GRPOConfig(folder, **defaults | settings),
        train_dataset=Dataset.from_dict({"prompt": prompts}),
        rollout_func=rollouts,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=MODEL)
    parser.add_argument("--steps", type=int, default=10)
    given = parser.parse_args()
    rollouts = Rollouts(given.model, dtype="float32", max_model_len=256, gpu_memory_utilization=0.3)
    with tempfile.TemporaryDirectory() as folder:
        trainer = make_trainer(given.model, folder, rollouts, max_steps=given.steps)
        trainer.train()
    rewards = [line["reward"] for line in trainer.state.log_history if "reward" in line]
    print("Mean reward at each step:", *(f"{reward:.2f}" for reward in rewards))


if __name__ == "__main__":
    main()
