"""The table of speeds that `tools/gpu-check` prints. To add to it, write a `@rows` generator."""

import json
import statistics
import subprocess
import sys
import tempfile
import time
import traceback
from contextlib import nullcontext
from functools import cache, partial
from pathlib import Path
from typing import NamedTuple

import torch
import torch.nn.functional as F

from octavo import LLM, SamplingParams, ops
from octavo.ops import lora

REHEARSAL = "--rehearse" in sys.argv
DEVICE = "cpu" if REHEARSAL else "cuda"
HEADS, KV_HEADS, HEAD_SIZE, PAGE = 32, 8, 128, 16
MEASUREMENTS = []


class Row(NamedTuple):
    what: str
    unit: str
    ours: float | None
    torch: float | None = None
    ceiling: float | None = None
    target: float | None = None
    """On an H100."""


def rows(generator):
    MEASUREMENTS.append(generator)
    return generator


def gpu():
    """A context in which ops run on the GPU, or on the emulator for a rehearsal."""
    if not REHEARSAL:
        if not torch.cuda.is_available():
            sys.exit("torch finds no GPU; --rehearse runs on the emulator")
        return nullcontext()
    sys.path.append(str(Path(__file__).resolve().parents[1]))
    from tests.emulator import SM_89

    return SM_89.selected()


def size(real, toy):
    return toy if REHEARSAL else real


def random(*shape, dtype=torch.bfloat16):
    return torch.randn(shape, dtype=dtype, device=DEVICE)


def ints(values):
    return torch.as_tensor(values).to(DEVICE, torch.int32)


def wall_seconds(function):
    start = time.perf_counter()
    function()
    return time.perf_counter() - start


def seconds(function, calls=10):
    """The median time of a call, replayed from a graph so that Python is not in it."""
    if REHEARSAL:
        return wall_seconds(function)
    function()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function()
    times = [wall_seconds(lambda: (graph.replay(), torch.cuda.synchronize())) for _ in range(9)]
    return statistics.median(times) / calls


@cache
def copy_rate():
    """GB/s, read plus written."""
    source, target = random(2, size(1 << 29, 1 << 10))
    return 2 * source.nbytes / seconds(lambda: target.copy_(source)) / 1e9


@cache
def matmul_rate():
    """TFLOP/s."""
    a, b = random(2, size(8192, 32), size(8192, 32))
    return 2 * len(a) ** 3 / seconds(lambda: a @ b.T) / 1e12


@rows
def ceilings():
    yield Row("copy", "GB/s", None, copy_rate())
    yield Row("bfloat16 matrix product", "TFLOP/s", None, matmul_rate())


def attention_seconds(sequences, queries, length, stored=torch.bfloat16):
    """Ours over shuffled pages, and torch's over contiguous keys."""
    pages = sequences * length // PAGE
    cache = ops.KVCache(*random(2, KV_HEADS, pages, PAGE, HEAD_SIZE).to(stored).transpose(1, 2))
    table = ints(torch.randperm(pages).view(sequences, -1))
    batch = table, ints(torch.arange(sequences + 1) * queries), ints([length] * sequences)
    query = random(sequences * queries, HEADS, HEAD_SIZE)
    dense = (
        random(sequences, HEADS, queries, HEAD_SIZE),
        *random(2, sequences, KV_HEADS, length, HEAD_SIZE),
    )
    return (
        seconds(
            lambda: ops.attention(query, cache, *batch, scale=HEAD_SIZE**-0.5, max_queries=queries)
        ),
        seconds(
            lambda: F.scaled_dot_product_attention(*dense, is_causal=queries > 1, enable_gqa=True)
        ),
    )


@rows
def attention():
    for sequences, length, share in size([(64, 4096, 0.85), (1, 32768, 0)], [(2, 32, 0.85)]):
        gigabytes = sequences * length * KV_HEADS * HEAD_SIZE * 4 / 1e9
        rates = (gigabytes / each for each in attention_seconds(sequences, 1, length))
        name = f"decode attention, {sequences} x {length}"
        yield Row(name, "GB/s", *rates, copy_rate(), share * copy_rate() or None)
    sequences, length = size((64, 4096), (2, 32))
    times = attention_seconds(sequences, 1, length, torch.float8_e4m3fn)
    yield Row("decode attention, FP8 cache", "us", *(1e6 * each for each in times))
    for length, target in size([(8192, 330), (1024, None)], [(32, None)]):
        work = 2 * HEADS * HEAD_SIZE * length**2 / 1e12
        rates = (work / each for each in attention_seconds(1, length, length))
        yield Row(f"causal prefill, {length}", "TFLOP/s", *rates, matmul_rate(), target)


@rows
def rowwise():
    x, weight = random(size(32768, 2), 4096), random(4096)
    gate, up = x.chunk(2, dim=1)
    cases = {
        "RMSNorm": (
            2,
            lambda: ops.norm(x, weight, eps=1e-5),
            lambda: F.rms_norm(x, [4096], weight),
        ),
        "gated SiLU": (1.5, lambda: ops.activate(x, "silu", gated=True), lambda: F.silu(gate) * up),
    }
    for name, (passes, *functions) in cases.items():
        rates = (passes * x.nbytes / seconds(function) / 1e9 for function in functions)
        yield Row(name, "GB/s", *rates, copy_rate())


@rows
def sampling():
    logits = 3 * random(size(256, 2), size(128256, 500), dtype=torch.float32)
    ones = torch.ones(len(logits), device=DEVICE)
    zeros, top_p, seeds = 0 * ones, 0.9 * ones, ones.cumsum(0).long()
    none = ints(zeros)
    greedy = seconds(lambda: ops.sample(logits, zeros, zeros, none, ones, seeds, none))
    yield Row("greedy sampling", "us", 1e6 * greedy, 1e6 * seconds(lambda: logits.argmax(-1)))
    nucleus = seconds(lambda: ops.sample(logits, ones, zeros, none, top_p, seeds, none))
    by_sorting = seconds(lambda: logits.softmax(-1).sort().values.cumsum(-1))
    yield Row("top-p sampling", "us", 1e6 * nucleus, 1e6 * by_sorting)


PROJECTIONS = size(
    [(6144, 4096), (4096, 4096), (28672, 4096), (4096, 14336)],  # Those of a Llama-3.1-8B block.
    [(32, 128)],
)
COPIES = size(4, 1)  # Of a block's weights, so that even 4-bit ones come from memory and not L2.


def block_seconds(multiply, inputs, weights):
    """The time of one block's four products. `inputs(k)` and `weights(n, k)` make operands."""
    operands = [(inputs(k), weights(n, k)) for _ in range(COPIES) for n, k in PROJECTIONS]
    return seconds(lambda: [multiply(*pair) for pair in operands], calls=2) / COPIES


def codes(*shape, dtype):
    return (4 * random(*shape)).to(dtype)


@rows
def eight_bit_products():
    fp8, weights = torch.float8_e4m3fn, sum(n * k for n, k in PROJECTIONS)
    ones = cache(lambda *shape: torch.ones(shape, device=DEVICE))

    def scaled(multiply):
        return lambda a, b: multiply(
            a, b, ones(len(a), 1), ones(1, b.shape[1]), out_dtype=torch.bfloat16
        )

    for name, dtype, theirs, share in [
        ("FP8", fp8, scaled(torch._scaled_mm), 0.95),
        ("int8", torch.int8, torch._int_mm, 1),
    ]:
        if not ops.has_scaled_mm(torch.device(DEVICE), dtype):
            continue
        for m in size([32, 256, 4096], [32]):  # torch._int_mm takes no fewer than 17.
            operands = partial(codes, m, dtype=dtype), lambda n, k, t=dtype: codes(n, k, dtype=t).T
            ours = scaled(ops.cutlass_scaled_mm)
            rates = [
                2 * m * weights / block_seconds(multiply, *operands) / 1e12
                for multiply in (ours, size(theirs, ours))
            ]
            yield Row(f"{name} products, {m} tokens", "TOP/s", *rates, None, share * rates[1])


def grouped(n, k, bits, sparse):
    values = torch.randint(2**bits, (n, k), dtype=torch.uint8, device=DEVICE)
    if sparse:
        values[:, ::2] = 2 ** (bits - 1)
    scales = random(n, k // 128, dtype=torch.float32)
    return ops.pack_linear(ops.GroupedWeight(values, scales, 128, bits, sparse=sparse))


@rows
def narrow_weights():
    for name, bits, sparse, batches in [
        ("4-bit", 4, False, size([1, 16, 64, 1024], [1])),
        ("4-bit 2:4", 4, True, size([1, 16], [1])),
        ("8-bit", 8, False, size([1, 16], [1])),
    ]:
        for m in batches:
            ours = block_seconds(
                ops.linear, partial(random, m), partial(grouped, bits=bits, sparse=sparse)
            )
            gain = block_seconds(F.linear, partial(random, m), random) / ours
            ceiling = 16 / ((bits / 2 + 1 if sparse else bits) + 32 / 128)
            target = 3 if bits == 4 and m <= 16 else None
            yield Row(f"{name} weights, {m} tokens", "x bf16", gain, 1, ceiling, target)


@rows
def input_quantization():
    x, weight = random(size(32768, 2), 4096), random(4096)
    into = ops.InputFormat(torch.float8_e4m3fn)
    for name, passes, function in [
        ("RMSNorm to FP8", 1.5, lambda: ops.norm_and_quantize(x, weight, into=into, eps=1e-5)),
        ("gated SiLU to FP8", 1.25, lambda: ops.quantize(x, into, "silu", gated=True)),
    ]:
        yield Row(name, "GB/s", passes * x.nbytes / seconds(function) / 1e9, None, copy_rate())


def grouped_mm_moe(x, gate_up, down, weights, ids):
    """The same mixture from torch's own ops, with no host sync."""
    chosen, order = ids.flatten().sort()
    ends = torch.searchsorted(chosen, torch.arange(len(down), device=DEVICE), right=True).int()
    gate, up = torch._grouped_mm(x[order // ids.shape[1]], gate_up.mT, ends).chunk(2, dim=1)
    products = torch._grouped_mm(F.silu(gate) * up, down.mT, ends)
    products = torch.empty_like(products).index_copy_(0, order, products)
    return (weights.to(x.dtype)[:, None] @ products.unflatten(0, ids.shape))[:, 0]


@rows
def experts():
    count, width, inner = 8, size(4096, 64), size(14336, 64)
    gate_up, down = random(count, 2 * inner, width) / 64, random(count, width, inner) / 64
    packed = ops.pack_experts(count, gate_up.__getitem__, down.__getitem__)
    for tokens in size([1, 16, 512, 4096], [1, 17]):
        x, routing = random(tokens, width), ops.topk_softmax(random(tokens, count), 2)
        times = [seconds(partial(ops.fused_moe, x, packed, *routing)), None]
        if REHEARSAL or (torch.version.cuda and torch.cuda.get_device_capability()[0] in (9, 10)):
            times[1] = seconds(partial(grouped_mm_moe, x, gate_up, down, *routing))
        name, weights = f"Mixtral's experts, {tokens} tokens", 3 * width * inner
        if tokens <= 16:
            gigabytes = len(routing.ids.unique()) * weights * 2 / 1e9
            rates = (each and gigabytes / each for each in times)
            yield Row(name, "GB/s", *rates, copy_rate(), 0.8 * copy_rate())
        else:
            rates = [each and routing.ids.numel() * weights * 2 / 1e12 / each for each in times]
            yield Row(name, "TFLOP/s", *rates, matmul_rate(), rates[1])


def adapter_bank(n, k, slots=8, rank=16):
    parts = {6144: [4096, 1024, 1024], 28672: [14336, 14336]}.get(n, [n])
    bank = lora.AdapterBank.allocate(slots, rank, k, parts, torch.bfloat16, DEVICE)
    pairs = [(torch.randn(rank, k) / k, torch.randn(width, rank)) for width in parts]
    for slot in range(slots):
        bank.write(slot, pairs)
    return random(n, k), bank


@rows
def adapters():
    def adapted(segments, x, layer):
        weight, bank = layer
        lora.lora_expand(F.linear(x, weight), lora.lora_shrink(x, bank, segments), bank, segments)

    for m in size([1, 64, 4096], [9]):
        segments = lora.Segments(ints(torch.randperm(m)), ints(torch.arange(9) * m // 8))
        ours = block_seconds(partial(adapted, segments), partial(random, m), adapter_bank)
        share = 100 * block_seconds(F.linear, partial(random, m), random) / ours
        yield Row(f"8 rank-16 adapters, {m} tokens", "% of base", share, None, 100, 80)


LLAMA_8B = {
    "model_type": "llama",
    "architectures": ["LlamaForCausalLM"],
    "vocab_size": size(128256, 300),
    "hidden_size": size(4096, 64),
    "intermediate_size": size(14336, 64),
    "num_hidden_layers": size(32, 1),
    "num_attention_heads": size(HEADS, 4),
    "num_key_value_heads": size(KV_HEADS, 1),
    "max_position_embeddings": 8192,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
FIRST_TOKEN = """
import os, octavo
llm = octavo.LLM(**{})
llm.generate({{"prompt_token_ids": [3]}}, octavo.SamplingParams(max_tokens=1), use_tqdm=False)
os._exit(0)
"""


def tokens_per_second(llm, requests, length):
    prompts = torch.randint(llm.requests.limits.vocab_size, (requests, length)).tolist()
    params = SamplingParams(temperature=0, max_tokens=length, ignore_eos=True)
    batch = [{"prompt_token_ids": prompt} for prompt in prompts]
    return requests * length / wall_seconds(lambda: llm.generate(batch, params, use_tqdm=False))


@rows
def llama():
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "config.json").write_text(json.dumps(LLAMA_8B))
        options = {
            "model": folder,
            "device": DEVICE,
            "load_format": "dummy",
            "skip_tokenizer_init": True,
        }
        options |= size({}, {"max_num_batched_tokens": 16, "num_gpu_blocks_override": 16})
        command = [sys.executable, "-c", FIRST_TOKEN.format(options)]
        start = wall_seconds(lambda: subprocess.run(command, check=True))
        yield Row("Llama-3.1-8B shape, first token", "s", start, target=15)
        with LLM(**options) as llm:
            length = size(256, 4)
            tokens_per_second(llm, 1, length)
            ceiling = copy_rate() / 15.01  # The gigabytes of weights that a step reads.
            yield Row(
                "  one stream", "tokens/s", tokens_per_second(llm, 1, length), None, ceiling, 155
            )
            offline = tokens_per_second(llm, size(1024, 3), length)
            yield Row("  offline, 256 in and 256 out", "tokens/s", offline, target=11500)


def main():
    print("A rehearsal: these figures mean nothing." if REHEARSAL else torch.cuda.get_device_name())
    print(f"{'':36}{'':10}{'Octavo':>10}{'torch':>10}{'ceiling':>10}{'H100 goal':>10}")
    failed = False
    for measurement in MEASUREMENTS:
        torch.cuda.empty_cache()
        try:
            for what, unit, *figures in measurement():
                cells = "".join(" " * 10 if x is None else f"{x:10.1f}" for x in figures)
                print(f"{what:36}{unit:10}{cells}", flush=True)
        except Exception:  # Time on a GPU is scarce, so the other rows still run.
            traceback.print_exc()
            failed = True
    return failed


if __name__ == "__main__":
    with gpu():
        sys.exit(main())
