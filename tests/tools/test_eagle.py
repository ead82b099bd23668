"""The head that tools/eagle trains is the head that the engine runs."""

from importlib import import_module
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests import tiny_heads
from tests.runner.test_draft_heads import TIGHT, ask, drafts, llama  # noqa: F401

pytestmark = pytest.mark.extended


@torch.no_grad()
def test_an_exported_head_drafts_as_it_did_in_training(make_llm, tmp_path, monkeypatch, drafts):  # noqa: F811
    monkeypatch.syspath_prepend(Path(__file__).parents[2] / "tools" / "eagle")
    training, model, layers = import_module("train"), llama(tmp_path, 3), [0, 2, 3]
    network = training.Network(model.lm_head.weight, drafted=150)
    network.vocabulary.copy_(torch.arange(150) + 40)
    for weight in network.parameters():
        weight.copy_(weight.bfloat16())
    (head := tmp_path / "head").mkdir()
    network.export(head, layers)
    llm = make_llm(tmp_path, speculative_config={"model": str(head)}, **TIGHT)
    ask(llm, list(range(5, 40)), max_tokens=12)
    assert max(len(earlier) for _, earlier, _ in drafts) >= training.DEPTH - 1

    output_head = load_file(head / "model.safetensors")["lm_head.weight"]
    every_token = torch.arange(model.config.vocab_size)
    for verified, earlier, logits in drafts:
        if len(earlier) >= training.DEPTH:
            continue
        tokens = torch.tensor([*verified, *earlier, 0])
        parts = tiny_heads.block_inputs(model, tokens.tolist(), layers)
        states = torch.cat([training.normed(part) for part in parts], dim=1)
        batch = training.Batch([training.Text(tokens, states, 1, True)])
        # With these logits every draft counts as right, so that every run goes on.
        wanted = iter(tokens[depth + 2 :] for depth in range(training.DEPTH))
        network.logits = lambda *_, wanted=wanted: (next(wanted)[:, None] == every_token).float()
        state = list(batch.drafts(network, every_token))[len(earlier)].states[-1]
        torch.testing.assert_close(logits[40:190], output_head.float() @ state, atol=2e-3, rtol=0)
