#!/usr/bin/env python
"""Times one layer's attention for a decoded token against the context's length, dense and sparse.

The sizes are DeepSeek-V3.2's, with random bfloat16 caches in shuffled pages.
"""

import argparse
import time
from collections.abc import Callable

import torch

from octavo import ops

PAGE, ROW, VALUE, INDEX_HEADS, INDEX_KEY = 16, 576, 512, 64, 128
LAYERS = 4  # Take turns, so that a cache comes from memory as it does in a model.


def milliseconds(layers: list[Callable[[], object]], device: torch.device, repeats: int) -> float:
    """The least time for a layer. A GPU replays them as a graph, as it does a decode step."""

    def run() -> None:
        for layer in layers:
            layer()

    run()
    step = run
    if device.type == "cuda":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            run()

        def step() -> None:
            graph.replay()
            torch.cuda.synchronize()

    def timed() -> float:
        start = time.perf_counter()
        step()
        return time.perf_counter() - start

    return 1e3 * min(timed() for _ in range(repeats)) / len(layers)


def layer_calls(length: int, options: argparse.Namespace) -> list[Callable[[], object]]:
    """Dense attention, the indexer, and attention over its selection."""
    device, count = options.device, options.sequences
    dtype = torch.bfloat16 if device.type == "cuda" else torch.float32
    pages = count * -(-length // PAGE)
    table = torch.randperm(pages).view(count, -1).to(device, torch.int32)
    starts = torch.arange(count + 1, dtype=torch.int32, device=device)
    layout = starts, torch.full_like(starts[1:], length)

    def random(*shape: int, dtype: torch.dtype = dtype) -> torch.Tensor:
        return torch.randn(shape, dtype=dtype, device=device)

    rows, keys = (random(pages, 1, PAGE, n, dtype=torch.bfloat16) for n in (ROW, INDEX_KEY))
    query = random(count, options.heads, ROW)
    indexer = random(count, INDEX_HEADS, INDEX_KEY), random(count, INDEX_HEADS)

    def select() -> ops.Selection:
        source = ops.RowSource(keys, table)
        return ops.select_entries(*indexer, source, *layout, top_k=options.top_k)

    def attend(selection: ops.Selection | None) -> torch.Tensor:
        source = ops.RowSource(rows, table, selection=selection)
        return ops.attend_rows(
            query, [source], *layout, scale=ROW**-0.5, value_size=VALUE, max_queries=1
        )

    chosen = select()
    return [lambda: attend(None), select, lambda: attend(chosen)]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lengths", type=int, nargs="+", default=[2048, 8192, 32768, 131072])
    parser.add_argument("--sequences", type=int, default=1)
    parser.add_argument("--heads", type=int, default=128, help="of one tensor-parallel rank")
    parser.add_argument("--top-k", type=int, default=2048)
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--device", type=torch.device, default="cpu")
    options = parser.parse_args()
    print("| Context | Dense, ms | Indexer, ms | Selected, ms | Dense over sparse |")
    print("|---|---|---|---|---|")
    for length in options.lengths:
        kinds = zip(*(layer_calls(length, options) for _ in range(LAYERS)), strict=True)
        dense, *sparse = (milliseconds(list(k), options.device, options.repeats) for k in kinds)
        times = " | ".join(f"{each:.3g}" for each in (dense, *sparse))
        print(f"| {length:,} | {times} | {dense / sum(sparse):.1f} |", flush=True)


if __name__ == "__main__":
    main()
