"""Prometheus metrics under vLLM's names, labels and buckets, and a line of statistics."""

from octavo.server.metrics.exporter import Metrics

__all__ = ["Metrics"]
