import pytest
import torch

from octavo import ops
from octavo.layers.base import Extent
from octavo.runner.graphs import Recorded


def step(tokens):
    return Extent(tokens, tokens, tokens)


def test_a_replay_reads_new_inputs_and_only_live_rows():
    x = torch.zeros(8, 16)
    graph = Recorded(
        lambda e: ops.activate(ops.activate(x[: e.tokens], "relu"), "identity"), step(8)
    )
    for tokens in 8, 3:
        before = graph.run(step(0)).clone()
        x.normal_()
        out = graph.run(step(tokens))
        assert torch.equal(out[:tokens], x[:tokens].relu())
        assert torch.equal(out[tokens:], before[tokens:])


def test_layers_reuse_buffers_but_never_a_live_one():
    x, addresses = torch.randn(4, 16), set()

    def forward(extent):
        kept = y = ops.activate(x, "relu")[:, :8]
        for _ in range(20):
            y = ops.activate(y.view(4, 8), "silu")
            addresses.add(y.data_ptr())
            ops.activate(x, "gelu")
        return kept

    assert torch.equal(Recorded(forward, step(4)).run(step(4)), x.relu()[:, :8])
    assert len(addresses) == 2


@pytest.mark.parametrize("missed", [lambda x: x + 1, lambda x: x.T.reshape(-1), torch.Tensor.half])
@pytest.mark.parametrize("inference", [False, True])
def test_recording_refuses_a_torch_op_that_it_would_miss(missed, inference):
    with torch.inference_mode(inference):
        x = torch.randn(4, 16)
        with pytest.raises(RuntimeError, match="enforce_eager"):
            Recorded(lambda extent: missed(x), step(4)).run(step(4))
        assert torch.equal(ops.activate(x, "relu"), x.relu())
