#!/usr/bin/env python
"""Draws docs/guide/performance.svg from the first table of docs/guide/performance.md."""

import argparse
import re
from pathlib import Path

from matplotlib import pyplot

DOCS = Path(__file__).resolve().parents[2] / "docs/guide"
ROW = re.compile(r"^\| (.+?) \| (decode|prefill|batch) \|.* ([\d.]+) \|$", re.M)

argparse.ArgumentParser(description=__doc__).parse_args()
rows = ROW.findall((DOCS / "performance.md").read_text())[::-1]
labels = [f"{model}: {workload}" for model, workload, _ in rows]
ratios = [float(ratio) for _, _, ratio in rows]

pyplot.rcParams |= {"svg.fonttype": "none", "svg.hashsalt": "octavo"}
figure, axes = pyplot.subplots(figsize=(7, 0.9 + 0.27 * len(rows)), layout="constrained")
axes.bar_label(
    axes.barh(labels, ratios, color="#3b6ea5"), fmt="%.2f", label_type="center", color="w"
)
axes.axvline(1, color="0.3", linestyle=":", label="the fastest peer")
axes.set_xlabel("Octavo's tokens a second, over the fastest peer's")
axes.spines[["top", "right"]].set_visible(False)
figure.legend(loc="outside upper right", frameon=False)
figure.savefig(DOCS / "performance.svg", metadata={"Date": None, "Creator": None})
