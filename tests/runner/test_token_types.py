"""Token types reach a BERT model, whatever else is in the batch."""

import numpy as np
import pytest
import torch
from transformers import AutoModel, BertConfig

from octavo.core.messages import Request
from tests import tiny
from tests.engine.test_scheduler import run
from tests.ops.harness import CPU_BACKENDS, GPU_BACKENDS

TOKENS = list(range(5, 25))
TYPES = [None, [0] * 20, [0] * 7 + [1] * 13, [2, 0, 1, 1] * 5]


@pytest.mark.parametrize("backend", [CPU_BACKENDS[0], GPU_BACKENDS[0]], ids=str)
def test_token_types_match_transformers(tmp_path, make_llm, backend):
    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = BertConfig(vocab_size=30, num_hidden_layers=1, type_vocab_size=3, **sizes)
    model = tiny.save_model(tmp_path, config, AutoModel)
    requests = [
        Request(id=str(i), prompt=TOKENS, max_tokens=0, token_types=types, no_chunking=True)
        for i, types in enumerate(TYPES)
    ]
    with backend.selected():
        small = {"max_model_len": 64, "max_num_batched_tokens": 64, "num_gpu_blocks_override": 16}
        llm = make_llm(tmp_path, device=backend.device, dtype="float32", max_num_seqs=3, **small)
        found = [np.frombuffer(delta.pooled, np.float32) for delta in run(llm._engine, *requests)]
    with torch.no_grad():
        types = torch.tensor([each or [0] * 20 for each in TYPES])
        expected = model(torch.tensor([TOKENS] * 4), token_type_ids=types).last_hidden_state[:, 0]
    np.testing.assert_allclose(found, expected, atol=1e-4)
