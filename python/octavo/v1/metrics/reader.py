"""vLLM's path to the results of `LLM.get_metrics`."""

from octavo.frontend.metrics import Counter as Counter
from octavo.frontend.metrics import Gauge as Gauge
from octavo.frontend.metrics import Histogram as Histogram
from octavo.frontend.metrics import Metric as Metric
from octavo.frontend.metrics import Vector as Vector
