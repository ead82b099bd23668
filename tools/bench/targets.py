#!/usr/bin/env python
"""Octavo's speed targets on a CPU: each ratio to the fastest peer, beside the machine's limit.

It prints the first table of docs/guide/performance.md, which also says what the folder of peers
holds. The exit status is 1 if a row reaches neither its target nor 90% of its limit.
"""

import argparse
import json
import re
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import gguf
import peers
import torch
import transformers
from workloads import batch_shapes

from octavo import ops
from octavo.core.options import DEFAULT_MODEL

HERE = Path(__file__).parent
GRANITE = "ibm-granite/granite-3.1-1b-a400m-instruct"
WIDE = transformers.LlamaConfig(
    num_hidden_layers=4,
    hidden_size=3072,
    intermediate_size=8192,
    num_attention_heads=24,
    num_key_value_heads=8,
    vocab_size=49152,
    tie_word_embeddings=True,
)
BITS = {None: (16, 16), "int8": (8.2, 8.2), "int4": (5.4, 8.2)}  # Of the layers and the head.
PEERS = "llama.cpp", "openvino", "transformers"
WORKLOADS = "decode", "prefill", "batch"
NEAR_THE_LIMIT = 0.9


@dataclass(frozen=True)
class Case:
    title: str
    model: str
    """A model on the Hub, or a folder among the peers'."""
    targets: dict[str, float]
    quantization: str | None = None
    gguf: str | None = None
    openvino: str | None = None
    """The exported model's folder."""
    transformers: bool = False
    same_file: bool = False
    """Whether Octavo loads the GGUF file too. `model` is then only for the limit."""


def targets(decode: float, prefill: float, batch: float) -> dict[str, float]:
    return {"decode": decode, "prefill": prefill, "batch": batch}


SMOL = "SmolLM2-135M"
HYBRIDS = {"qwen3_5_text": "Qwen3.5", "granitemoehybrid": "Granite 4", "lfm2": "LFM2"}
CUT_DOWN = {"gemma4-small": "Gemma 4 E2B, 8 layers", "gemma4-dense": "Gemma 4 12B, 2 layers"}
CASES = {
    "16": Case(f"{SMOL}, 16-bit", DEFAULT_MODEL, targets(1.45, 1.4, 1.65), None, "F16", "ov-fp16"),
    "int8": Case(f"{SMOL}, int8", DEFAULT_MODEL, targets(1.8, 2.1, 2.8), "int8", "Q8_0", "ov-int8"),
    "int4": Case(f"{SMOL}, int4", DEFAULT_MODEL, {"decode": 2.3}, "int4", "Q4_0"),
    "moe": Case(
        "Granite 1B MoE, 16-bit",
        GRANITE,
        {"decode": 1.3, "prefill": 1.7},
        gguf="granite-f16",
        transformers=True,
    ),
    **{
        prefix + name: Case(
            f"{title}, {name}", model, targets(1.4, 1.5, 2.5), gguf=prefix + name, same_file=True
        )
        for prefix, title, model in (
            ("", SMOL, DEFAULT_MODEL),
            ("granite-", "Granite 1B MoE", GRANITE),
        )
        for name in ("Q4_K_M", "Q8_0")
    },
    "wide": Case("Wide Llama, 16-bit", "wide", {"prefill": 1.25}, transformers=True),
    **{
        name: Case(f"Small {title}, 16-bit", name, targets(1.3, 1.5, 2), gguf=name)
        for name, title in HYBRIDS.items()
    },
    **{
        name: Case(f"{title}, 16-bit", name, {"decode": 1.3, "prefill": 1.5}, gguf=name)
        for name, title in CUT_DOWN.items()
    },
    "gpt_oss": Case(
        "gpt-oss, 4 layers, MXFP4", "gpt_oss", {"decode": 1.3, "prefill": 1.5}, gguf="gpt_oss"
    ),
}


def measure_ceilings() -> dict[str, float]:
    """Bytes read a second, and operations a second in each type that the machine multiplies."""
    flags = "-std=c++17 -O3 -march=native -fopenmp -DOCTAVO_LEVEL=portable"
    with tempfile.TemporaryDirectory() as folder:
        source = f"-I{HERE.parents[1] / 'csrc'}", HERE / "ceilings.cpp"
        subprocess.run(["c++", *flags.split(), *source, "-o", f"{folder}/ceilings"], check=True)
        lines = subprocess.check_output(f"{folder}/ceilings", text=True)
    print(lines, end="")
    return {name: float(value) * 1e9 for name, value in re.findall(r"(\w+): ([\d.]+)", lines)}


def bits_of(case: Case, folder: Path) -> tuple[float, float]:
    """The mean bits of a weight in the layers, and in the head."""
    if not case.same_file:
        return BITS[case.quantization]
    tensors = {t.name: t for t in gguf.GGUFReader(folder / f"{case.gguf}.gguf").tensors}
    head = tensors.get("output.weight") or tensors["token_embd.weight"]
    layers = [tensor for name, tensor in tensors.items() if name.startswith("blk.")]
    size, count = sum(t.n_bytes for t in layers), sum(t.n_elements for t in layers)
    return 8 * size / count, 8 * head.n_bytes / head.n_elements


def limit(model: str, widths: tuple[float, float], workload: str, peak: dict[str, float]) -> float:
    """The tokens a second if decoding took only its reads, and the others only their products.

    A recurrent layer's state and its arithmetic count for nothing.
    """
    c = transformers.AutoConfig.from_pretrained(model)
    with torch.device("meta"):
        network = transformers.AutoModelForCausalLM.from_config(c)
    weights = queries = keys = 0.0  # Those that a token meets; the widths of all attention layers.
    mxfp4 = skipped_mxfp4 = 0.0  # Those of experts in that format, whose products are of integers.
    skipped = 0.0  # Those after a `TailBlock`'s write to the cache, which a prompt need not meet.
    shared = getattr(c, "num_kv_shared_layers", 0 if c.model_type == "gpt_oss" else -1)
    last_caching = c.num_hidden_layers - 1 - shared
    for name, matrix in network.named_parameters():
        if "embed_tokens" in name or "lm_head" in name or matrix.dim() == 1:
            continue
        is_experts = matrix.dim() == 3 and "conv" not in name
        met = matrix.numel() * (c.num_experts_per_tok / len(matrix) if is_experts else 1)
        layer = re.search(r"layers\.(\d+)", name)
        is_late = layer and int(layer[1]) >= last_caching + bool(re.search(r"\.[qkv]_proj", name))
        if is_experts and hasattr(c, "quantization_config"):
            mxfp4 += met
            skipped_mxfp4 += met * bool(is_late)
            continue
        weights += met
        if is_late:
            skipped += met
        elif name.endswith("k_proj.weight"):
            keys += len(matrix)
        elif (
            name.endswith(("attn.o_proj.weight", "attn.out_proj.weight")) and "linear_" not in name
        ):
            queries += matrix.shape[1]
    head = c.vocab_size * c.hidden_size
    bits, head_bits = widths
    if workload == "decode":
        cache = 2 * keys * 2 * 192  # At the mean length.
        return peak["read"] / ((weights * bits + mxfp4 * 4.25 + head * head_bits) / 8 + cache)
    floats = peak.get("bfloat16", peak["float32"])
    shapes = batch_shapes() if workload == "batch" else [(1024, 1)]
    seconds = 0.0
    for size, new in shapes:
        tokens = size + new - 1
        products = tokens * (weights - skipped) + new * (skipped + head)
        seconds += 2 * products / (floats if bits == 16 else peak["int8" if bits > 8 else "int4"])
        seconds += 2 * (tokens * (mxfp4 - skipped_mxfp4) + new * skipped_mxfp4) / peak["int4"]
        seconds += 2 * queries * tokens**2 / floats
    return (sum(new for _, new in shapes) if workload == "batch" else 1024) / seconds


def flags_for(case: Case, model: str, a: argparse.Namespace) -> list[str]:
    loaded = a.peers / f"{case.gguf}.gguf" if case.same_file else model
    flags = ["--model", loaded, "--options", json.dumps({"quantization": case.quantization})]
    flags += ["--repeats", a.repeats, "--workloads", *(w for w in a.workloads if w in case.targets)]
    if case.gguf:
        flags += ["--llama-cpp", a.peers / "llama-server", a.peers / f"{case.gguf}.gguf"]
    if case.openvino:
        flags += ["--openvino", a.peers / "ov/bin/python", a.peers / case.openvino]
        flags += ["--openvino-cache", "u8" if case.quantization else "f16"]
    if case.transformers:
        flags += ["--transformers", a.transformers]
    return list(map(str, flags))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("peers", type=Path, help="the folder of peers and their models")
    parser.add_argument("--cases", nargs="+", choices=CASES, default=list(CASES))
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--transformers", default="float32", help="its faster dtype here")
    a = parser.parse_args()
    name = re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    print(f"{name[1] if name else 'This processor'}, at the level {ops.cpu_level()}")
    results, ceilings = [], []
    for case in map(CASES.get, a.cases):
        if not case.targets.keys() & a.workloads:
            continue
        model = case.model if "/" in case.model else str(a.peers / case.model)
        if case.model == "wide" and not Path(model).exists():
            wide = transformers.AutoModelForCausalLM.from_config(WIDE, dtype="bfloat16")
            wide.save_pretrained(model)
            transformers.AutoTokenizer.from_pretrained(DEFAULT_MODEL).save_pretrained(model)
        ceilings.append(measure_ceilings())
        measured = peers.compare(peers.parse(flags_for(case, model, a)))
        results += [(case, model, *each) for each in measured.items()]

    # Neighbours on a shared machine lower its ceilings for a while. The limit is the best seen.
    peak, missed = {name: max(each[name] for each in ceilings) for name in ceilings[0]}, []
    for case, model, workload, rates in results:
        ours, target = rates.pop("octavo"), case.targets[workload]
        ratio = ours / max(rates.values())
        most = limit(model, bits_of(case, a.peers), workload, peak)
        theirs = [f"{rates[peer]:,.0f}" if peer in rates else "" for peer in PEERS]
        cells = case.title, workload, f"{ours:,.0f}", *theirs, f"{most:,.0f}", f"{ours / most:.0%}"
        print(f"| {' | '.join(cells)} | {target} | {ratio:.2f} |")
        if ratio < target and ours < NEAR_THE_LIMIT * most:
            missed.append(f"{case.title} {workload}")
    sys.exit(f"below target: {'; '.join(missed)}" if missed else 0)


if __name__ == "__main__":
    main()
