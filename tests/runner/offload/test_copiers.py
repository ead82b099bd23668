"""The copiers against plain indexing, and the order that the GPU's puts on its streams."""

from contextlib import contextmanager
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.core.transfers import Entry
from octavo.runner.offload.copiers import BATCH_BYTES, Copier, GpuCopier

CPU = torch.device("cpu")


def entries(*places):
    return [Entry(b"", 0, place) for place in places]


@pytest.mark.parametrize("make", [Copier, lambda pieces: GpuCopier(pieces, CPU, 0)])
@pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, torch.bfloat16, torch.float32], ids=str)
def test_any_bits_go_out_in_the_order_of_the_pieces_and_come_back(make, dtype):
    def noise(*shape):
        return torch.randint(256, (*shape, 16 * dtype.itemsize), dtype=torch.uint8)

    by_head, by_page = noise(7, 9).transpose(0, 1), noise(9, 5)
    pieces = [
        *by_head[:, :5].split([2, 3], 1),
        by_head[:, 6:],
        *by_page.split([1, 4], 1),
        noise(9, 1),
    ]
    before, gap = torch.cat(pieces, dim=1), by_head[:, 5].clone()
    copier = make({0: [piece.view(dtype) for piece in pieces]})
    rows = copier.read(entries(4, 0))()
    assert np.array_equal(rows, before[[4, 0]].flatten(1).numpy())
    copier.write_for_load(entries(1, 8), rows)()
    assert torch.equal(torch.cat(pieces, dim=1), before[[0, 4, 2, 3, 4, 5, 6, 7, 0]])
    assert torch.equal(by_head[:, 5], gap)


@pytest.mark.parametrize("heads", [1, 2])
def test_a_uniform_models_page_takes_one_copy(make_llm, heads):
    overrides = {"num_key_value_heads": heads}
    llm = make_llm(kv_offloading_size=0.01, load_format="dummy", hf_overrides=overrides)
    assert len(llm._engine.executor.runner.offload.tiers._copier._pieces[0]) == 1


class Streams(TorchDispatchMode):
    """Stands in for `torch.cuda`. Each stream knows which ops its next one comes after."""

    def __init__(self):
        super().__init__()
        self.current, self.after = self.Stream(CPU), {}

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.run(op.overloadpacket.__name__)
        return op(*args, **kwargs or {})

    def run(self, name):
        self.after[name] = set(self.current.done)
        self.current.done.add(name)

    def current_stream(self, device):
        return self.current

    def Stream(self, device):
        stream = SimpleNamespace(done=set())
        stream.wait_stream = stream.wait_event = lambda other: stream.done.update(other.done)
        return stream

    def Event(self):
        event = SimpleNamespace(done=set(), query=lambda: False, synchronize=lambda: None)
        event.record = lambda stream: event.done.update(stream.done)
        return event

    @contextmanager
    def stream(self, stream):
        before, self.current = self.current, stream
        yield
        self.current = before


def test_copies_are_ordered_with_the_steps_that_touch_their_pages_and_no_others(monkeypatch):
    streams = Streams()
    monkeypatch.setattr(torch, "get_device_module", lambda _: streams)
    copier, after = GpuCopier({0: [torch.zeros(4, 2, 16)]}, CPU, BATCH_BYTES + 200), streams.after
    with streams:
        streams.run("computes")
        rows = copier.read(entries(0))()
        streams.run("overwrites")
        assert "computes" in after["index_select"] and "index_select" in after["copy_"]
        assert "index_select" in after["overwrites"] and "copy_" not in after["overwrites"]

        copier.start_load()
        streams.run("goes on")
        copier.write_for_load(entries(1), rows)
        streams.run("goes further")
        assert "overwrites" in after["index_copy_"] and "goes on" not in after["index_copy_"]
        assert "index_copy_" not in after["goes further"]
        copier.cancel_loads()
        streams.run("takes the page")
        assert "index_copy_" in after["takes the page"]

        for waits in False, True:  # The third copy finds the staging memory full.
            copier.read(entries(2))
            assert ("copy_" in after["index_select"]) == waits
