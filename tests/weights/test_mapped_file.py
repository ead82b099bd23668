import psutil
import pytest
import torch
from safetensors.torch import load_file, save_file

from octavo.weights.mapped_file import MappedFile


def test_every_tensor_is_what_safetensors_reads(tmp_path):
    dtypes = torch.float32, torch.bfloat16, torch.float8_e4m3fn, torch.int64, torch.bool
    shapes = (), (0, 3), (7,), (3, 1500)
    tensors = {f"{s}{d}": (9 * torch.randn(s)).to(d) for s in shapes for d in dtypes}
    save_file(tensors, path := tmp_path / "model.safetensors")
    file, expected = MappedFile(path), load_file(path)
    assert file.names == sorted(expected)
    for name in 2 * file.names:  # The second time, after its pages were dropped.
        torch.testing.assert_close(file.read(name), expected[name], atol=0, rtol=0)


@pytest.mark.parametrize("size", [20_000, 3_000_000])
def test_only_tensors_in_use_stay_resident(tmp_path, size):
    def resident():
        return sum(each.rss for each in psutil.Process().memory_maps() if each.path == str(path))

    tensors = {f"{i:04}": torch.ones(size, dtype=torch.uint8) for i in range(12_000_000 // size)}
    save_file(tensors, path := tmp_path / "model.safetensors")
    file = MappedFile(path)
    view = file.read("0001")[1:]
    assert view.all()
    for name in file.names:
        assert file.read(name).all()
    assert size <= resident() < size + 20_000
    del view
    assert resident() < 20_000
