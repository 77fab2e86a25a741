"""The metrics that runs are compared by, from their logs and saved results."""

import collections
import dataclasses
import math
import posixpath
import statistics
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from jaxmtp.experiments.arms import Arms, Run
from jaxmtp.experiments.intervals import Estimate, estimate_mean, estimate_paired_difference
from jaxmtp.runs.metrics_log import get_first_depth

VALIDATION = "validation"
EVALUATION = "evaluation"
NEXT_TOKEN_LOSS = "next-token loss"
EXPECTED_LENGTH = "expected accepted length"
# Already shown under other names, or not comparable between objectives.
_STANDARD_KEYS = (
    *("step", "tokens_seen", "loss", "ntp_loss", "depth_loss", "bits_per_byte"),
    *("kl", "tv", "divergence"),
)

type Metrics = Iterator[tuple[str, float | None]]


@dataclasses.dataclass(frozen=True)
class MetricTable:
    """Metrics that were measured with the same settings, on every run that has them."""

    kind: str
    request: str
    values: dict[str, dict[str, dict[int, float]]]  # By metric, then by arm, then by seed.

    def get_mean(self, metric: str, arm: str) -> Estimate | None:
        return estimate_mean(self._get_seed_values(metric, arm).values())

    def get_difference(self, metric: str, arm: str, baseline: str) -> Estimate | None:
        return estimate_paired_difference(
            self._get_seed_values(metric, arm), self._get_seed_values(metric, baseline)
        )

    def get_depth_means(self, metric: str, arm: str) -> list[Estimate]:
        """The means of "METRIC at depth k", for every depth that the arm has."""
        means: list[Estimate] = []
        while value := self.get_mean(f"{metric} at depth {len(means) + 1}", arm):
            means.append(value)
        return means

    def filter_arms(self, arms: Iterable[str]) -> list[str]:
        """The arms that have any metric in this table."""
        return [arm for arm in arms if any(arm in by_arm for by_arm in self.values.values())]

    def _get_seed_values(self, metric: str, arm: str) -> dict[int, float]:
        return self.values.get(metric, {}).get(arm, {})


def build_tables(arms: Arms) -> list[MetricTable]:
    """Unfinished runs are excluded, since their metrics are from another step."""
    table_values: dict[tuple[str, str], Any] = collections.defaultdict(dict)
    finished_runs = [(arm, run) for arm in arms for run in arms[arm] if run.is_finished]
    for arm, run in finished_runs:
        sources: dict[tuple[str, str], Metrics] = {
            (result.kind, result.request): _EXTRACTORS[result.kind](result.figures)
            for result in run.results
        }
        if run.validation and run.validation[-1]["step"] == run.step:
            sources[VALIDATION, _describe_validation_set(run)] = _extract_validation_metrics(
                run.validation[-1]
            )
        if run.evaluation and run.evaluation[-1]["step"] == run.step:
            sources[EVALUATION, _describe_evaluation(run)] = _extract_other_metrics(
                run.evaluation[-1]
            )
        for source, metrics in sources.items():
            for name, value in metrics:
                if value is not None and math.isfinite(value):
                    table_values[source].setdefault(name, {}).setdefault(arm, {})[
                        run.config.seed
                    ] = value
    order = [VALIDATION, EVALUATION, *_EXTRACTORS]
    return [
        MetricTable(*key, table_values[key])
        for key in sorted(table_values, key=lambda key: order.index(key[0]))
    ]


def _describe_validation_set(run: Run) -> str:
    """Describes the settings that determine a run's validation windows."""
    config = run.config
    data = run.config.data
    description = (
        f"up to {config.validation_batches * config.batch_size:,} sequences of {config.seq_len:,}"
    )
    description += ", with document masks" if data.document_masking else ""
    if not data.validation:
        description += f", from a held-out {data.holdout:.3g}"
        description += f" weighted {data.weights}" if data.weights else ""
    return description


def _extract_validation_metrics(record: dict[str, Any]) -> Metrics:
    yield NEXT_TOKEN_LOSS, record["ntp_loss"]
    yield "bits per byte", record["bits_per_byte"]
    head_metrics = {
        "loss": record["depth_loss"][1:],
        "KL": record.get("kl", []),
        "TV": record.get("tv", []),
    }
    if head_metrics["TV"] and all(None not in values for values in head_metrics.values()):
        # As if each depth were accepted independently, with probability 1 − TV.
        yield EXPECTED_LENGTH, float(np.cumprod(1 - np.array(head_metrics["TV"])).sum())
        for name, values in head_metrics.items():
            yield f"{name}, mean of {len(values)} heads", statistics.fmean(values)
        for name, values in head_metrics.items():
            yield from _label_by_depth(name, values)
    yield from _extract_other_metrics(record)


def _describe_evaluation(run: Run) -> str:
    settings = dataclasses.asdict(run.config.evaluation)
    return ", ".join(
        f"{name}={value}" for name, value in settings.items() if value and name != "every"
    )


def _extract_other_metrics(record: dict[str, Any]) -> Metrics:
    """Those of each source, of each task and of a custom loss, under their own names."""
    for name, value in record.items():
        if name in _STANDARD_KEYS or name.startswith("loss/"):
            continue
        if isinstance(value, list):
            depths = enumerate(value, get_first_depth(record, value))
            yield from ((f"{name} at depth {depth}", number) for depth, number in depths)
        else:
            yield name, value


def _extract_draft_metrics(results: dict[str, Any]) -> Metrics:
    """Averages over files with equal weights."""

    def average_over_files(name: str) -> Any:
        return np.mean([np.array(result[name], float) for result in results.values()], 0).tolist()

    yield "tokens per round", average_over_files("tokens_per_round")
    yield "speed-up", average_over_files("speedup")
    if len({result["draft"] for result in results.values()}) == 1:
        yield from _label_by_depth("AR", average_over_files("ar"))
        yield from _label_by_depth("CAR", average_over_files("car"))
    for name, result in _shorten_paths(results) if len(results) > 1 else ():
        yield f"tokens per round, {name}", result["tokens_per_round"]


def _extract_perplexity_metrics(results: dict[str, Any]) -> Metrics:
    for name, result in _shorten_paths(results):
        yield f"perplexity, {name}", result["perplexity"]
        yield f"bits per byte, {name}", result["bits_per_byte"]


def _extract_task_metrics(results: dict[str, Any]) -> Metrics:
    for task, metrics in results.items():
        yield from ((f"{task}, {name}", metric["value"]) for name, metric in metrics.items())


def extract_diagnostic_metrics(result: dict[str, Any]) -> Metrics:
    yield "effective rank", result["effective_rank"]
    yield from ((f"mass in the top {n}", mass) for n, mass in result["coverage"].items())
    labels = {
        "snr": "SNR",
        "norm_share": "share by norm",
        "projection_share": "share by projection",
        "cosine": "cosine with the next-token gradient",
        "probe": "step probe",
    }
    for key, label in labels.items() if "overall" in result else ():
        for component, name in {"kl": f"g_KL's {label}", "res": f"g_res's {label}"}.items():
            yield name, result["overall"][component][key]
            yield from _label_by_depth(
                name, [components[component][key] for components in result["by_depth"]]
            )


def _label_by_depth(name: str, values: list[float | None]) -> Metrics:
    return ((f"{name} at depth {k}", value) for k, value in enumerate(values, 1))


def _shorten_paths(by_path: dict[str, Any]) -> Iterator[tuple[str, Any]]:
    by_absolute_path = {f"/{path.lstrip('/')}": value for path, value in by_path.items()}
    common_path = posixpath.commonpath(list(map(posixpath.dirname, by_absolute_path)))
    return (
        (posixpath.relpath(path, common_path), value) for path, value in by_absolute_path.items()
    )


_EXTRACTORS = {
    "prompts": _extract_draft_metrics,
    "data": _extract_perplexity_metrics,
    "tasks": _extract_task_metrics,
    "diagnostics": extract_diagnostic_metrics,
}
