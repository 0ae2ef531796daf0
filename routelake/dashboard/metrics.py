"""Prometheus gauges."""

from collections.abc import Iterable, Iterator

from prometheus_client import generate_latest
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from routelake.dashboard import queries
from routelake.dashboard.charts import Charts

# By query: the columns that label a gauge, and each gauge's column, name and meaning.
_GAUGES = {
    "runs": (
        ["run"],
        [
            ("requests", "requests", "Requests in the run."),
            ("tokens", "tokens", "Tokens in the run."),
            ("missing_tokens", "missing_tokens", "Tokens that should have routing and have none."),
            ("coverage", "coverage_ratio", "The share of forwarded tokens that have routing."),
            ("last_step", "last_step", "The highest step."),
            ("mean_reward", "mean_reward", "The mean reward in the newest step that has any."),
            ("captured_at", "last_capture_timestamp_seconds", "When the newest segment was captured."),
        ],
    ),
    "newest_mismatch": (
        ["run"],
        [
            ("router_mismatch", "router_mismatch_ratio", "The newest routelake/router_mismatch of the trainer."),
            ("k3_kl", "k3_kl", "The newest routelake/k3_kl of the trainer."),
        ],
    ),
    "alert_counts": (["run", "kind"], [("alerts", "alerts", "Rows of the alerts view.")]),
    "newest_balance": (
        ["run", "layer"],
        [
            ("max_vio", "max_vio", "(max - mean) / mean of the experts' load in the newest step."),
            ("cv", "load_cv", "The load's coefficient of variation in the newest step."),
            ("entropy", "load_entropy_nats", "The load's entropy in the newest step."),
            ("dead_experts", "dead_experts", "Experts without a token in the newest step."),
            ("hot_experts", "hot_experts", "Experts above twice the mean load in the newest step."),
        ],
    ),
}


class Gauges(Collector):
    def __init__(self, charts: Charts, runs: Iterable[str]) -> None:
        self._charts = charts
        self._runs = runs

    def render(self) -> bytes:
        return generate_latest(self)

    def collect(self) -> Iterator[GaugeMetricFamily]:
        answers = {query: self._charts.answer(queries.build(query, {})) for query in _GAUGES}
        unreadable = {run for answer in answers.values() for run in answer.unreadable}
        meaning = "1 if the run is damaged or of a newer format, so that some or all of its gauges are absent."
        family = GaugeMetricFamily("routelake_run_unreadable", meaning, labels=["run"])
        for run in sorted({*self._runs, *unreadable}):
            family.add_metric([run], run in unreadable)
        yield family
        for query, (labels, gauges) in _GAUGES.items():
            answer = answers[query]
            rows = [dict(zip(answer.columns, row, strict=True)) for row in answer.rows]
            for column, name, meaning in gauges:
                family = GaugeMetricFamily(f"routelake_{name}", meaning, labels=labels)
                for row in rows:
                    if (value := row[column]) is not None:
                        number = value.timestamp() if column == "captured_at" else value
                        family.add_metric([str(row[label]) for label in labels], number)
                yield family
