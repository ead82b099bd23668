"""Running the forward pass without Python between its ops.

A step works on fixed buffers, and its kernels read lengths from memory. So a forward pass can be
captured once, when a step first needs it, and replayed for every step that fits.
"""

from octavo.runner.graphs.base import Eager, Forward, Graphs
from octavo.runner.graphs.captured import Captured, GraphPool
from octavo.runner.graphs.recorded import Recorded

__all__ = ["Captured", "Eager", "Forward", "GraphPool", "Graphs", "Recorded"]
