#!/usr/bin/env python
"""Have a model answer prompts, and save its hidden states for train.py. Run it again for more."""

import argparse
import json
import random
import re
import time
from pathlib import Path

import torch
from prompts import some_prompts
from safetensors.torch import save_file
from torch import Tensor
from torch.nn.functional import rms_norm

from octavo import LLM, SamplingParams
from octavo.core.options import DEFAULT_MODEL
from octavo.core.step import StepPlan
from octavo.models.draft_heads.taps import BlockInputs

PROMPTS_IN_A_FILE, LONGEST_ANSWER = 192, 144


class Recorder:
    """Keeps, for each prompt, the normalised inputs of some blocks at every position."""

    def __init__(self, llm: LLM) -> None:
        runner = llm._engine.executor.runner
        blocks = len(runner.model.blocks)
        self.layers = [blocks // 7, blocks * 3 // 4, blocks]
        self._taps = BlockInputs(runner.model, self.layers)
        self._taps.allocate(runner.limits.max_step_tokens, torch.float32, runner.device)
        self._forward, runner.forward = runner.forward, self._step
        self._running: dict[int, Tensor] = {}
        self.states: dict[tuple[int, ...], Tensor] = {}

    def _step(self, plan: StepPlan) -> None:
        self._forward(plan)
        for admission in plan.admissions:
            prompt, shared = tuple(admission.tokens[: admission.prompt_length]), admission.shared
            if prompt not in self.states:
                shape = len(prompt) + LONGEST_ANSWER, self._taps.width
                states = torch.zeros(shape, dtype=torch.float16)
                if shared:  # These come from the prefix cache, and are not computed again.
                    first = next(p for p in self.states if p[:shared] == prompt[:shared])
                    states[:shared] = self.states[first][:shared]
                self.states[prompt] = states
            self._running[admission.seq_index] = self.states[prompt]
        parts = self._taps.values[: sum(plan.counts)].unflatten(1, (len(self.layers), -1))
        normed = rms_norm(parts, parts.shape[-1:]).flatten(1).split(plan.counts)
        for seq_index, start, rows in zip(plan.seq_indices, plan.starts, normed, strict=True):
            self._running[seq_index][start : start + len(rows)] = rows


def collect(model: str, folder: Path, minutes: float) -> None:
    """Write files of answers until so many minutes of CPU time are spent."""
    folder.mkdir(parents=True, exist_ok=True)
    answers: list[str] = []
    with LLM(model, quantization="int8", max_num_seqs=96, max_model_len=512) as llm:
        recorder, end = Recorder(llm), time.process_time() + 60 * minutes
        pieces = map(llm.get_tokenizer().decode, ([token] for token in range(2000, 30000)))
        words = [piece[1:] for piece in pieces if re.fullmatch(r" [a-z]{6,}", piece)]
        while time.process_time() < end:
            number = len(list(folder.glob("*.safetensors")))
            prompts = some_prompts(random.Random(number), PROMPTS_IN_A_FILE, answers, words)
            # Sampled answers are more varied, and greedy ones show how often a draft is right.
            params = [
                SamplingParams(temperature=0.6 * (i % 2), seed=number, max_tokens=LONGEST_ANSWER)
                for i in range(len(prompts))
            ]
            chats = [[{"role": "user", "content": prompt}] for prompt in prompts]
            outputs = llm.chat(chats, params, use_tqdm=False)
            answers += (output.outputs[0].text for output in outputs)
            texts = [each.prompt_token_ids + list(each.outputs[0].token_ids) for each in outputs]
            texts = [text[:-1] for text in texts]  # The last token has no state.
            states = [recorder.states[tuple(each.prompt_token_ids)] for each in outputs]
            tensors = {
                "tokens": torch.tensor([token for text in texts for token in text]),
                "states": torch.cat([s[: len(t)] for s, t in zip(states, texts, strict=True)]),
                "lengths": torch.tensor([len(text) for text in texts]),
                "prompt_lengths": torch.tensor([len(each.prompt_token_ids) for each in outputs]),
                "greedy": torch.tensor([each.temperature == 0 for each in params]),
            }
            about = {"model": model, "layers": json.dumps(recorder.layers)}
            save_file(tensors, folder / f"{number:04}.safetensors", about)
            print(f"file {number}: {len(tensors['tokens'])} tokens", flush=True)
            recorder.states.clear()
            llm.reset_prefix_cache()


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data", type=Path, help="the folder to add files to")
    parser.add_argument("--model", default=DEFAULT_MODEL, help="a Llama with tied embeddings")
    parser.add_argument("--minutes", type=float, default=10, help="of CPU time, on all threads")
    arguments = parser.parse_args()
    collect(arguments.model, arguments.data, arguments.minutes)
