"""The report's plots. Points are means over seeds, and bars are their 95% intervals."""

import collections
import dataclasses
import io
import itertools
import statistics
import textwrap
from collections.abc import Mapping, Sequence
from typing import Any

import matplotlib
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.lines import Line2D
from matplotlib.ticker import MaxNLocator

from jaxmtp.experiments import metric_tables
from jaxmtp.experiments.arms import Arms
from jaxmtp.experiments.intervals import Estimate
from jaxmtp.experiments.metric_tables import EXPECTED_LENGTH, NEXT_TOKEN_LOSS, MetricTable

_MAX_COLUMNS = 3
# In inches. Three panels span a two-column page, so a paper includes a figure without scaling.
_PANEL_SIZE = (2.25, 1.9)
_LEGEND_CHARACTER_SIZE = (0.06, 0.16)
_LEGEND_HANDLE_LENGTH = 8  # In characters, with padding.
_MARKERS = "osD^v<>P"
_RC_PARAMS: Any = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.linewidth": 0.6,
    "figure.dpi": 150,
    "savefig.dpi": 300,
    "pdf.fonttype": 42,  # TrueType. Many publishers reject the default, Type 3.
    "text.usetex": False,  # A matplotlibrc may enable it, and arm names are not TeX.
}
# Without a timestamp, the same data gives the same bytes.
_METADATA: dict[str, Any] = {"svg": {"Date": None}, "pdf": {"CreationDate": None}, "png": {}}


@matplotlib.rc_context(_RC_PARAMS)
def render_figure(figure: Figure, file_format: str) -> bytes:
    """Returns the contents of an "svg", "pdf" or "png" file."""
    file = io.BytesIO()
    figure.savefig(file, format=file_format, metadata=_METADATA[file_format])
    figure.set_layout_engine("none")  # Other formats reuse the layout, which is slow to compute.
    return file.getvalue()


@matplotlib.rc_context(_RC_PARAMS)
def plot_loss_curves(arms: Arms) -> Figure:
    figure, (train, validation) = _create_panels(2)
    for axes, split in ((train, "train"), (validation, "validation")):
        lines = {}
        for arm, runs in arms.items():
            losses = collections.defaultdict(list)
            # An unfinished run would bias the mean, with a discontinuity where that run ends.
            plotted_runs = [run for run in runs if run.is_finished] or runs[:1]
            for record in (record for run in plotted_runs for record in getattr(run, split)):
                # Step 0 would compress the y axis.
                if record["step"] and record["ntp_loss"] is not None:
                    losses[record["step"]].append(record["ntp_loss"])
            lines[arm] = {step: statistics.fmean(losses[step]) for step in sorted(losses)}
        for arm, line in lines.items():
            style = _get_style(arm, list(arms))
            marker_interval = max(1, len(line) // 8)
            axes.plot(
                list(line), list(line.values()), linewidth=1, markevery=marker_interval, **style
            )
        axes.set(title=f"Next-token loss, {split}", xlabel="step")
    return _add_legend(figure, list(arms))


@matplotlib.rc_context(_RC_PARAMS)
def plot_by_depth(table: MetricTable, names: Mapping[str, str], arms: Sequence[str]) -> Figure:
    """Plots one panel per metric. `names` maps each metric to its title."""
    figure, panels = _create_panels(len(names))
    for axes, (name, title) in zip(panels, names.items(), strict=True):
        for arm in arms:
            _plot_depth_line(axes, table.get_depth_means(name, arm), _get_style(arm, arms))
        axes.set(title=title, xlabel="depth")
    return _add_legend(figure, arms, table.filter_arms(arms))


@matplotlib.rc_context(_RC_PARAMS)
def plot_trade_off(table: MetricTable, arms: Arms) -> Figure:
    """Next-token loss against acceptance. Labeled lines join arms that differ only in λ."""
    figure, (axes,) = _create_panels(1, scale=1.5)
    points_by_config = collections.defaultdict(list)
    for arm, (run, *_) in arms.items():
        loss, length = (table.get_mean(name, arm) for name in (NEXT_TOKEN_LOSS, EXPECTED_LENGTH))
        if not loss:
            continue
        style = _get_style(arm, list(arms))
        if not length:
            axes.axvline(loss.mean, color=style["color"], linestyle=":")
            continue
        axes.errorbar(loss.mean, length.mean, length.margin, loss.margin, linewidth=0.8, **style)
        objective = run.config.objective
        without_weight = dataclasses.replace(objective, weight=0)
        shared_config = dataclasses.replace(run.config, seed=0, objective=without_weight)
        points_by_config[shared_config].append((objective.weight, loss.mean, length.mean))
    for shared_config, points in points_by_config.items():
        _, losses, lengths = zip(*sorted(points), strict=True)
        axes.plot(losses, lengths, color="0.7", linewidth=0.8, zorder=0)
        for weight, point_loss, point_length in points if len(points) > 1 else ():
            label = f"λ={weight:g} K={shared_config.trained_model.draft_depth}"
            axes.annotate(
                label, (point_loss, point_length), (5, 5), textcoords="offset points", size=6
            )
    axes.set(xlabel=NEXT_TOKEN_LOSS, ylabel=EXPECTED_LENGTH)
    return _add_legend(figure, list(arms), table.filter_arms(arms))


@matplotlib.rc_context(_RC_PARAMS)
def plot_diagnostic_table(table: MetricTable, arms: Sequence[str]) -> Figure:
    titles = {
        "SNR": "Gradient SNR",
        "share by projection": "Share of the MTP gradient",
        "cosine with the next-token gradient": "Cosine with next-token gradient",
        "step probe": "Step probe: Δ next-token loss",
    }
    titles = {name: title for name, title in titles.items() if f"g_KL's {name}" in table.values}
    figure, (*panels, coverage, rank) = _create_panels(len(titles) + 2)
    measured_arms = table.filter_arms(arms)
    for axes, (name, title) in zip(panels, titles.items(), strict=True):
        for arm, (component, linestyle) in itertools.product(
            measured_arms, (("g_KL", "-"), ("g_res", "--"))
        ):
            values = table.get_depth_means(f"{component}'s {name}", arm)
            _plot_depth_line(axes, values, _get_style(arm, arms) | {"linestyle": linestyle})
        axes.set(title=title, xlabel="depth (solid: g_KL, dashed: g_res)")
    coverage_metrics = {
        int(name.split()[-1]): name for name in table.values if name.startswith("mass")
    }
    for index, arm in enumerate(measured_arms):
        masses = {
            n: value
            for n in sorted(coverage_metrics)
            if (value := table.get_mean(coverage_metrics[n], arm))
        }
        _plot_line(coverage, masses, _get_style(arm, arms))
        if value := table.get_mean("effective rank", arm):
            _plot_line(rank, {index: value}, _get_style(arm, arms))
    coverage.set(title="Teacher's mass in its top N", xlabel="N", xscale="log")
    rank.set(title="Readout's effective rank", xticks=[], xlim=(-1, len(measured_arms)))
    return _add_legend(figure, arms, measured_arms)


def plot_diagnostics(results: Mapping[str, dict[str, Any]]) -> Figure:
    """Plots results of `diagnose`.

    Args:
      results: Maps each legend label to a result.
    """
    values: dict[str, Any] = collections.defaultdict(dict)
    for arm, result in results.items():
        for name, value in metric_tables.extract_diagnostic_metrics(result):
            if value is not None:
                values[name][arm] = {0: value}
    return plot_diagnostic_table(MetricTable("diagnostics", "", values), list(results))


def _create_panels(panel_count: int, scale: float = 1) -> tuple[Figure, list[Axes]]:
    row_count = -(-panel_count // _MAX_COLUMNS)
    column_count = min(panel_count, _MAX_COLUMNS)
    size = scale * _PANEL_SIZE[0] * column_count, scale * _PANEL_SIZE[1] * row_count
    figure = Figure(size, layout="constrained")
    panels = [
        figure.add_subplot(row_count, column_count, index + 1) for index in range(panel_count)
    ]
    for axes in panels:
        axes.spines[["top", "right"]].set_visible(False)
        axes.grid(color="0.92", linewidth=0.6)
    return figure, panels


def _get_style(arm: str, arms: Sequence[str]) -> dict[str, Any]:
    index = arms.index(arm)
    colors = matplotlib.color_sequences["tab10"]
    marker = _MARKERS[index // len(colors) % len(_MARKERS)]
    return {"color": colors[index % len(colors)], "marker": marker, "markersize": 3}


def _plot_line(axes: Axes, points: Mapping[int, Estimate], style: dict[str, Any]) -> None:
    means = [p.mean for p in points.values()]
    margins = [p.margin or 0 for p in points.values()]
    axes.errorbar(list(points), means, margins, linewidth=1, **style)


def _plot_depth_line(axes: Axes, values: Sequence[Estimate], style: dict[str, Any]) -> None:
    _plot_line(axes, dict(enumerate(values, 1)), style)
    axes.xaxis.set_major_locator(MaxNLocator(integer=True, min_n_ticks=1))


def _add_legend(figure: Figure, arms: Sequence[str], plotted_arms: Sequence[str] = ()) -> Figure:
    """Adds the legend below the panels, and extends the figure to fit it."""
    plotted_arms = plotted_arms or arms
    width, height = figure.get_size_inches()
    character_width, line_height = _LEGEND_CHARACTER_SIZE
    line_length = int(width / character_width)
    # Truncation could give two arms the same label.
    labels = [textwrap.fill(arm, line_length - _LEGEND_HANDLE_LENGTH) for arm in plotted_arms]
    column_count = max(1, line_length // (max(map(len, labels), default=0) + _LEGEND_HANDLE_LENGTH))
    line_count = sum(label.count("\n") + 1 for label in labels)
    figure.set_size_inches(width, height + line_height * -(-line_count // column_count))
    handles = [Line2D([], [], linewidth=1, **_get_style(arm, arms)) for arm in plotted_arms]
    legend = figure.legend(
        handles,
        ["arm"] * len(labels),
        loc="outside lower center",
        ncols=column_count,
        frameon=False,
    )
    for text, label in zip(legend.get_texts(), labels, strict=True):
        # Matplotlib would parse "$" as math, and hide a label that starts with "_".
        text.set(text=label, parse_math=False)
    return figure
