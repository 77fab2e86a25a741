"""A report's tables and loss curves as CSV, in long format and at full precision."""

import csv
import io
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jaxmtp.experiments.arms import Arms
from jaxmtp.experiments.intervals import Estimate
from jaxmtp.experiments.metric_tables import MetricTable

type Row = Sequence[str | float | None]

_KEY_COLUMNS = ("table", "settings", "metric", "arm")
_ESTIMATE_COLUMNS = ("mean", "margin", "ci_low", "ci_high", "seed_count")
_SUMMARY_COLUMNS = (
    *_KEY_COLUMNS,
    *_ESTIMATE_COLUMNS,
    "baseline",
    *(f"difference_{name}" for name in _ESTIMATE_COLUMNS),
)
# Spreadsheets evaluate a cell that starts with one of these, even if it is quoted. The apostrophe
# is included so that the escape is reversible.
_ESCAPED_PREFIXES = ("=", "+", "-", "@", "'")


def render_csv_files(
    tables: Mapping[str, MetricTable], arms: Arms, baseline: str
) -> dict[str, bytes]:
    """Returns each file's contents by its name."""
    summary_rows: list[Row] = []
    run_rows: list[Row] = []
    workdirs = {(arm, run.config.seed): str(run.directory) for arm in arms for run in arms[arm]}
    for name, table in tables.items():
        for metric, values_by_arm in table.values.items():
            for arm, values in values_by_arm.items():
                key = (name, table.request, metric, arm)
                mean = _expand_estimate(table.get_mean(metric, arm))
                paired = None if arm == baseline else table.get_difference(metric, arm, baseline)
                summary_rows.append((*key, *mean, baseline, *_expand_estimate(paired)))
                run_rows += [(*key, seed, values[seed], workdirs[arm, seed]) for seed in values]
    curve_columns = ("arm", "seed", "finished", "split", "step", "ntp_loss")
    return {
        "summary.csv": _encode_csv(_SUMMARY_COLUMNS, summary_rows),
        "runs.csv": _encode_csv((*_KEY_COLUMNS, "seed", "value", "workdir"), run_rows),
        "loss-curves.csv": _encode_csv(curve_columns, _iterate_curve_rows(arms)),
    }


def _expand_estimate(estimate: Estimate | None) -> Row:
    """The values of `_ESTIMATE_COLUMNS`."""
    if not estimate:
        return (None,) * len(_ESTIMATE_COLUMNS)
    mean, margin, seed_count = estimate
    bounds = (None, None) if margin is None else (mean - margin, mean + margin)
    return mean, margin, *bounds, seed_count


def _iterate_curve_rows(arms: Arms) -> Iterator[Row]:
    for arm, runs in arms.items():
        for run in runs:
            key = (arm, run.config.seed, int(run.is_finished))
            for split, records in (("train", run.train), ("validation", run.validation)):
                yield from ((*key, split, record["step"], record["ntp_loss"]) for record in records)


def _encode_csv(columns: Sequence[str], rows: Iterable[Row]) -> bytes:
    text = io.StringIO()
    # Quotes distinguish an arm named 0.5 from a number.
    writer = csv.writer(text, quoting=csv.QUOTE_STRINGS, lineterminator="\n")
    writer.writerow(columns)
    writer.writerows(map(_escape_formula, row) for row in rows)
    return text.getvalue().encode()


def _escape_formula(cell: str | float | None) -> str | float | None:
    is_formula = isinstance(cell, str) and cell.lstrip().startswith(_ESCAPED_PREFIXES)
    return f"'{cell}" if is_formula else cell
