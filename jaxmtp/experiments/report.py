"""Compares runs on one self-contained HTML page, and optionally in figure and CSV files."""

import base64
import collections
import math
import os
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

import jinja2
from etils import epath
from matplotlib.figure import Figure

from jaxmtp.data.sources import Patterns, normalize_patterns
from jaxmtp.errors import require
from jaxmtp.evaluation.highlight import render_html
from jaxmtp.experiments import metric_tables, plots
from jaxmtp.experiments.arms import Arms, find_arms
from jaxmtp.experiments.assets import write_assets
from jaxmtp.experiments.csv_tables import render_csv_files
from jaxmtp.experiments.intervals import Estimate
from jaxmtp.experiments.metric_tables import MetricTable
from jaxmtp.utils import files

_GENERATOR_TAG = b'<meta name="generator" content="jaxmtp report">'
_FIGURE_FORMATS = ("pdf", "png")
_FORMATS = (*_FIGURE_FORMATS, "csv")
_TITLES = {
    metric_tables.VALIDATION: "Validation",
    metric_tables.EVALUATION: "Evaluation during training",
    "prompts": "Drafts",
    "data": "Perplexity",
    "tasks": "Benchmarks",
    "diagnostics": "Diagnostics",
}


class _Plot(NamedTuple):
    name: str  # For file names, so it never includes the user's text.
    caption: str
    figure: Figure


def report(
    runs: Patterns,
    out: str | os.PathLike[str],
    baseline: str | None = None,
    *,
    assets: str | os.PathLike[str] | None = None,
    formats: str | Sequence[str] | None = None,
) -> dict[str, Any]:
    """Writes an HTML report that compares `runs`, and returns its metrics.

    Runs that differ only in their seed form an arm. Each arm is paired, seed by seed, with the
    baseline.

    Args:
      runs: Workdirs, or directories that contain them.
      out: The .html file to write.
      baseline: An arm's name. The default is the first arm with the `mtp` objective.
      assets: A directory in which to write the figures and tables as separate files.
      formats: Any of "pdf", "png" and "csv", for `assets`. The default is all three.
    """
    file = _resolve_page_path(out)
    require(
        assets or formats is None, "--formats needs --assets, the directory to write the files to."
    )
    formats = _parse_formats(formats)
    directory = None if assets is None else _resolve_assets_path(assets, file)
    arms = find_arms(normalize_patterns(runs))
    baseline = baseline or max(arms, key=lambda arm: _rank_as_baseline(arms, arm))
    require(baseline in arms, f"--baseline must be one of the arms: {'; '.join(arms)}.")
    arms = {baseline: arms[baseline]} | arms
    tables = _name_tables(metric_tables.build_tables(arms))
    curves = plots.plot_loss_curves(arms)
    plots_by_table = {name: _create_plots(table, arms) for name, table in tables.items()}
    page = _render_page(arms, baseline, curves, tables, plots_by_table)

    asset_paths = []
    if directory:
        contents = _render_figure_files(curves, plots_by_table, formats)
        contents |= render_csv_files(tables, arms, baseline) if "csv" in formats else {}
        write_assets(directory, contents, formats)
        asset_paths = [str(directory / name) for name in contents]
    files.write_atomically(file, page)
    return {
        "out": str(file),
        "assets": asset_paths,
        "baseline": baseline,
        "runs": [
            {"arm": arm, "seed": run.config.seed, "workdir": str(run.directory), "state": run.state}
            for arm in arms
            for run in arms[arm]
        ],
        "tables": [_serialize_table(table, baseline) for table in tables.values()],
    }


def format_estimate(value: Estimate, sign: str = "") -> str:
    """Formats `value` to the second significant digit of its margin."""
    if not value.margin:
        return f"{value.mean:{sign}.4g}"
    decimals = max(0, 1 - math.floor(math.log10(value.margin)))
    return f"{value.mean:{sign}.{decimals}f} ± {value.margin:.{decimals}f}"


def _resolve_page_path(out: str | os.PathLike[str]) -> epath.Path:
    file = files.resolve_path(out)
    is_replaceable = not file.exists() or (
        not file.is_dir() and _GENERATOR_TAG in file.read_bytes()[:1000]
    )
    require(is_replaceable, f"{file} exists, and is not a report. Choose another --out.")
    require(
        file.suffix.lower() in (".html", ".htm"),
        f"A report is an HTML page, so --out must end in .html, not {file.name!r}. "
        "For PDF, PNG and CSV files, add --assets=DIR.",
    )
    return file


def _resolve_assets_path(assets: str | os.PathLike[str], page_path: epath.Path) -> epath.Path:
    require(assets, "--assets is empty. It must name a directory.")
    directory = files.resolve_path(assets)
    require(not directory.is_relative_to(page_path), f"--assets and --out both name {page_path}.")
    require(
        directory.is_dir() or not directory.exists(),
        f"--assets must name a directory, but {directory} is a file.",
    )
    return directory


def _parse_formats(formats: str | Sequence[str] | None) -> Sequence[str]:
    if formats is None:
        return _FORMATS
    names = formats.split(",") if isinstance(formats, str) else formats
    names = [str(name).strip().lower() for name in names]
    require(
        names and set(names) <= set(_FORMATS),
        f"--formats must list one or more of {','.join(_FORMATS)}, not {formats!r}.",
    )
    return names


def _rank_as_baseline(arms: Arms, arm: str) -> tuple[bool, bool]:
    return any(run.is_finished for run in arms[arm]), arms[arm][0].config.objective.name == "mtp"


def _name_tables(tables: Sequence[MetricTable]) -> dict[str, MetricTable]:
    """Tables of one kind get a digest of their settings. An index would change with new results."""
    kind_counts = collections.Counter(table.kind for table in tables)
    named_tables = {}
    for table in tables:
        suffix = f"-{files.compute_digest(table.request)[:8]}" * (kind_counts[table.kind] > 1)
        named_tables[_TITLES[table.kind].lower() + suffix] = table
    return named_tables


def _create_plots(table: MetricTable, arms: Arms) -> list[_Plot]:
    names = list(arms)
    if metric_tables.EXPECTED_LENGTH in table.values:
        titles = {"KL": "KL from the trunk", "TV": "TV (1 − acceptance)", "loss": "Loss"}
        caption = "The trade-off of λ and K (up and to the left is better)"
        return [
            _Plot("trade-off", caption, plots.plot_trade_off(table, arms)),
            _Plot("heads", "The heads, teacher-forced", plots.plot_by_depth(table, titles, names)),
        ]
    if "CAR at depth 1" in table.values:
        titles = {"AR": "Conditional acceptance rate", "CAR": "Cumulative acceptance rate"}
        figure = plots.plot_by_depth(table, titles, names)
        return [_Plot("acceptance", "Acceptance by depth", figure)]
    if table.kind == "diagnostics":
        return [_Plot("by-depth", "By depth", plots.plot_diagnostic_table(table, names))]
    return []


def _render_page(
    arms: Arms,
    baseline: str,
    curves: Figure,
    tables: dict[str, MetricTable],
    plots_by_table: dict[str, list[_Plot]],
) -> str:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader(__package__, ""),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters |= {"image": _encode_image, "estimate": format_estimate}
    environment.tests["by_depth"] = lambda name: " at depth " in name
    sections = [
        (name, _TITLES[t.kind], t, plots_by_table[name], list(_iterate_samples(t, arms)))
        for name, t in tables.items()
    ]
    template = environment.get_template("report.html.jinja")
    return template.render(arms=arms, baseline=baseline, curves=curves, sections=sections)


def _render_figure_files(
    curves: Figure, plots_by_table: dict[str, list[_Plot]], formats: Sequence[str]
) -> dict[str, bytes]:
    figures = {"loss-curves": curves}
    for table_name, table_plots in plots_by_table.items():
        figures |= {f"{table_name}-{plot.name}": plot.figure for plot in table_plots}
    return {
        f"{name}.{file_format}": plots.render_figure(figure, file_format)
        for name, figure in figures.items()
        for file_format in _FIGURE_FORMATS
        if file_format in formats
    }


def _iterate_samples(table: MetricTable, arms: Arms) -> Iterator[tuple[str, str]]:
    """Yields each arm's generated text for the first prompt."""
    for arm, runs in arms.items() if table.kind == "prompts" else ():
        results = (r for run in runs for r in run.results if r.kind == table.kind)
        result = next((r for r in results if r.request == table.request), None)
        if result and (sample := next(iter(result.figures.values()))["sample"]):
            yield arm, render_html(sample["prompt"], sample["pieces"])


def _serialize_table(table: MetricTable, baseline: str) -> dict[str, Any]:
    def serialize_cell(metric: str, arm: str) -> dict[str, Any]:
        mean = table.get_mean(metric, arm)
        difference = table.get_difference(metric, arm, baseline)
        assert mean
        paired = difference._asdict() if difference and arm != baseline else None
        return mean._asdict() | {"by_seed": table.values[metric][arm], "difference": paired}

    cells = {
        name: {arm: serialize_cell(name, arm) for arm in row} for name, row in table.values.items()
    }
    return {"kind": table.kind, "request": table.request, "figures": cells}


def _encode_image(figure: Figure) -> str:
    """Returns a data URL for <img>, in which scripts cannot run."""
    svg = plots.render_figure(figure, "svg")
    return f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}"
