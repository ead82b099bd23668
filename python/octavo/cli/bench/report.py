"""What a run of the load generator measured: figures, a table and a plot."""

from itertools import pairwise
from typing import Any

import numpy as np

from octavo.cli.bench.load import RequestTrace

_PERCENTILES = {"median": 50, "p90": 90, "p99": 99}
_LATENCIES = {
    "ttft": "time to first token",
    "tpot": "time per output token",
    "itl": "time between chunks",
    "e2el": "end to end",
}


def summarize(traces: list[RequestTrace]) -> dict[str, Any]:
    """A run's figures, under vLLM's names. Failed requests count only towards the duration."""
    good = [trace for trace in traces if trace.error is None]
    duration = max(trace.ended for trace in traces)
    inputs = sum(trace.input_tokens or 0 for trace in good)
    outputs = sum(trace.output_tokens or 0 for trace in good)
    figures = {
        "completed": len(good),
        "failed": len(traces) - len(good),
        "duration": duration,
        "total_input_tokens": inputs,
        "total_output_tokens": outputs,
        "request_throughput": len(good) / duration,
        "output_throughput": outputs / duration,
        "total_token_throughput": (inputs + outputs) / duration,
    }
    for name, values in _milliseconds(traces).items():
        figures[f"mean_{name}_ms"] = float(np.mean(values))
        for label, percent in _PERCENTILES.items():
            figures[f"{label}_{name}_ms"] = float(np.percentile(values, percent))
    return figures


def format_table(figures: dict[str, Any]) -> str:
    columns = ["mean", *_PERCENTILES]
    lines = [
        f"{'requests completed':<26}{figures['completed']:10}",
        f"{'requests failed':<26}{figures['failed']:10}",
        f"{'seconds':<26}{figures['duration']:10.2f}",
        f"{'requests a second':<26}{figures['request_throughput']:10.2f}",
        f"{'output tokens a second':<26}{figures['output_throughput']:10.2f}",
        f"{'all tokens a second':<26}{figures['total_token_throughput']:10.2f}",
        "",
        f"{'milliseconds':<26}" + "".join(f"{column:>10}" for column in columns),
    ]
    lines += [
        f"{title:<26}" + "".join(f"{figures[f'{column}_{name}_ms']:10.1f}" for column in columns)
        for name, title in _LATENCIES.items()
        if f"mean_{name}_ms" in figures
    ]
    return "\n".join(lines)


def save_plot(traces: list[RequestTrace], path: str) -> None:
    """Plot each request's timeline on the left, and the latencies' distributions on the right."""
    from matplotlib.figure import Figure

    figure = Figure(figsize=(12, 5), layout="constrained")
    timeline, distributions = figure.subplots(1, 2)
    rows = range(len(traces))
    firsts = [(trace.chunks or [trace.ended])[0] for trace in traces]
    colours = ["C3" if trace.error else "C0" for trace in traces]
    timeline.hlines(rows, [trace.sent for trace in traces], firsts, "0.7", label="waiting")
    timeline.hlines(rows, firsts, [trace.ended for trace in traces], colours, label="streaming")
    timeline.set(xlabel="seconds", ylabel="request")
    timeline.legend(loc="upper left")
    for name, values in _milliseconds(traces).items():
        distributions.ecdf(values, label=_LATENCIES[name])
    distributions.set(xscale="log", xlabel="milliseconds", ylabel="share at or below")
    distributions.legend()
    figure.savefig(path)


def _milliseconds(traces: list[RequestTrace]) -> dict[str, list[float]]:
    seconds: dict[str, list[float]] = {name: [] for name in _LATENCIES}
    for trace in traces:
        if trace.error is not None:
            continue
        seconds["e2el"].append(trace.ended - trace.sent)
        seconds["itl"] += [later - earlier for earlier, later in pairwise(trace.chunks)]
        if trace.chunks:
            seconds["ttft"].append(trace.chunks[0] - trace.sent)
            if (gaps := (trace.output_tokens or 0) - 1) > 0:
                seconds["tpot"].append((trace.ended - trace.chunks[0]) / gaps)
    return {name: [1000 * each for each in values] for name, values in seconds.items() if values}
