"""The service's Prometheus metrics. This module listens on nothing."""

import asyncio
from collections.abc import Collection, Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from leeway.serving.loop import Loop
from leeway.serving.status import State

_DELAY_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10)  # Seconds.
_ENCODING_PAUSE = 0.01  # Seconds after each metric, which is about one cycle of a batch.
_GAUGE_DESCRIPTIONS = {
    "active": "1 while Leeway writes to the plant",
    "enabled": "1 while the plant's enable is true",
    "alarms": "The number of alarms",
    "dial": "The dial in force",
    "prediction_error_ratio": "The model's recent error, over its error on the training log",
    "response_change_ratio": "The relative change of the plant's response to the actions",
    "cost": "The recent mean cost per period, with Leeway in charge",
    "baseline_cost": "The mean cost per period of the plant's own loop",
    "unfamiliar_ratio": "The share of recent periods with unfamiliar readings",
    "retrain": "1 if the monitor says to retrain",
    "recording_failed": "1 while the recording cannot be written",
}


class Metrics(Collector):
    """Reads the loops at each scrape, so call `encode_metrics` on the service's event loop.

    Attributes:
        registry: Holds every metric, and those of the process.
        cycle_delay: Takes the seconds from a period's start to the end of a controller's cycle.
    """

    def __init__(self, loops: Collection[Loop]) -> None:
        self._loops, self.registry = loops, CollectorRegistry()
        self.cycle_delay = Histogram(
            "leeway_cycle_delay_seconds",
            "From the start of a period until a controller's outputs and heartbeat are written",
            buckets=_DELAY_BUCKETS,
            registry=self.registry,
        )
        ProcessCollector(registry=self.registry)
        self.registry.register(self)

    def collect(self) -> Iterator[Metric]:
        gauges = {
            name: GaugeMetricFamily(f"leeway_{name}", description, labels=["controller"])
            for name, description in _GAUGE_DESCRIPTIONS.items()
        }
        periods = CounterMetricFamily(
            "leeway_periods", "Periods, by their state", labels=["controller", "state"]
        )
        dropped_rows = CounterMetricFamily(
            "leeway_dropped_rows", "Rows that were never recorded", labels=["controller"]
        )
        for loop in self._loops:
            status = loop.get_status()
            values = {
                "active": status.state == "active",
                "enabled": status.enabled,
                "alarms": len(status.alarms),
                "dial": status.dial,
                "recording_failed": loop.recorder.failure is not None,
            }
            if monitor := status.monitor:
                values |= {
                    "prediction_error_ratio": monitor.prediction_error_ratio,
                    "response_change_ratio": monitor.response_change,
                    "cost": monitor.cost,
                    "baseline_cost": monitor.baseline_cost,
                    "unfamiliar_ratio": monitor.unfamiliar_share,
                    "retrain": monitor.retrain,
                }
            for name, value in values.items():
                if value is not None:
                    gauges[name].add_metric([loop.name], float(value))
            for state in get_args(State):
                periods.add_metric([loop.name, state], loop.state_counts[state])
            dropped_rows.add_metric([loop.name], loop.recorder.dropped_count)
        yield from (*gauges.values(), periods, dropped_rows)


@dataclass
class _MetricCollector(Collector):
    metric: Metric

    def collect(self) -> Iterator[Metric]:
        yield self.metric


async def encode_metrics(registry: CollectorRegistry) -> bytes:
    """Return Prometheus's text format. Encoding it all at once would delay the periods then due."""
    parts = []
    for metric in [*registry.collect()]:
        await asyncio.sleep(_ENCODING_PAUSE)
        parts.append(generate_latest(_MetricCollector(metric)))
    return b"".join(parts)
