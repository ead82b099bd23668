"""Replacing an adapter under its old name."""

import os
from dataclasses import replace

from tests.frontend.inputs.test_lora import SCORED, save_adapter
from tests.training.models import PROMPTS, SMALL


def overwrite_unnoticed(folder, other):
    """As a copy that keeps times does, or a file system whose clock is coarse."""
    target = folder / "adapter_model.safetensors"
    before = target.stat()
    target.write_bytes((other / target.name).read_bytes())
    os.utime(target, ns=(before.st_atime_ns, before.st_mtime_ns))


def test_load_inplace_leaves_nothing_stale(pairs, make_llm, tmp_path):
    pair = pairs("llama")
    llm, fresh = (make_llm(pair.new, enable_lora=True, **SMALL) for _ in range(2))
    first, second = (
        save_adapter(tmp_path / str(seed), pair.trained, seed, target_modules=["v_proj"])[1]
        for seed in (1, 2)
    )

    def answers(llm, adapter):
        outputs = llm.generate(PROMPTS, SCORED, lora_request=adapter, use_tqdm=False)
        return [(each.prompt_logprobs, each.outputs[0].logprobs) for each in outputs]

    old, new = answers(llm, first), answers(fresh, second)
    overwrite_unnoticed(tmp_path / "1", tmp_path / "2")
    assert answers(llm, replace(first, load_inplace=True)) == new != old
    assert answers(llm, first) == new
