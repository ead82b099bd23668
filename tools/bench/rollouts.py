#!/usr/bin/env python3
"""Times GRPO's rollouts and steps with Octavo and with TRL's own generation in float32.

It also times an update of the weights beside a plain copy of them, and finds the largest gap
between the sampler's log-probabilities and the trainer's.
"""

import argparse
import runpy
import tempfile
import time
from pathlib import Path

import torch

EXAMPLE = runpy.run_path(str(Path(__file__).parents[2] / "examples/grpo/train.py"))


def seconds(work):
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def time_steps(trainer):
    """The seconds of a rollout, with any update of the weights, and of a whole step."""
    generate, rollouts = trainer._generate, []

    def timed(prompts):
        start = time.perf_counter()
        batch = generate(prompts)
        rollouts.append(time.perf_counter() - start)
        return batch

    trainer._generate = timed
    step = seconds(trainer.train) / trainer.args.max_steps
    del trainer._generate
    return min(rollouts), step


def time_update(llm, model):
    copies = [parameter.detach().clone() for parameter in model.parameters()]

    def copy():
        for target, parameter in zip(copies, model.parameters(), strict=True):
            target.copy_(parameter.detach())

    def update():
        llm.load_weights(model.named_parameters())
        llm.generate([], use_tqdm=False)  # An update ends with the next call for requests.

    return (min(seconds(work) for _ in range(5)) for work in (update, copy))


@torch.no_grad()
def largest_gap(rollouts, trainer):
    batch, gaps = rollouts(trainer.train_dataset["prompt"][:4], trainer), []
    for prompt, tokens, logprobs in zip(*batch.values(), strict=True):
        logits = trainer.model(torch.tensor([prompt + tokens])).logits[0, len(prompt) - 1 : -1]
        expected = logits.double().log_softmax(-1)[range(len(tokens)), tokens]
        gaps.append((expected - torch.tensor(logprobs)).abs().max().item())
    return max(gaps)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=EXAMPLE["MODEL"])
    parser.add_argument("--batch", type=int, default=8, help="completions of one prompt")
    parser.add_argument("--tokens", type=int, default=32, help="in a completion, at most")
    parser.add_argument("--steps", type=int, default=1)
    parser.add_argument("--dtype", default="float32", help="Octavo's")
    given = parser.parse_args()
    rollouts = EXAMPLE["Rollouts"](given.model, dtype=given.dtype, max_model_len=given.tokens + 64)
    settings = {
        "max_steps": given.steps,
        "per_device_train_batch_size": given.batch,
        "num_generations": given.batch,
        "max_completion_length": given.tokens,
        "disable_tqdm": True,
        "logging_strategy": "no",
    }
    with tempfile.TemporaryDirectory() as folder:
        trainer = EXAMPLE["make_trainer"](given.model, folder, rollouts, **settings)
        update, copy = time_update(rollouts.llm, trainer.model)
        print(f"update {update:.3f} s, copy {copy:.3f} s: {update / copy:.1f} times", flush=True)
        print(f"largest gap in log-probability {largest_gap(rollouts, trainer):.1e}", flush=True)
        ours = time_steps(trainer)
        own = time_steps(EXAMPLE["make_trainer"](given.model, folder, None, **settings))
    for name, new, old in zip(("rollout", "step"), ours, own, strict=True):
        print(f"{name} {new:.2f} s, with TRL's generation {old:.2f} s: {old / new:.1f} times")


if __name__ == "__main__":
    main()
