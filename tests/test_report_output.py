"""Tests for the files that `jaxmtp report` writes."""

import csv
import io
import json
import re

import matplotlib
import pytest
from scipy import stats

import jaxmtp
from jaxmtp.experiments import plots
from jaxmtp.experiments.assets import write_assets
from jaxmtp.experiments.metric_tables import MetricTable
from jaxmtp.experiments.status import TrialStatus
from jaxmtp.main import main
from jaxmtp.runs.results import Result
from jaxmtp.utils import files
from tests.helpers import make_run_config
from tests.test_comparison import write_fake_run

FORMULA_ARM = '=SUM(1,2)/../"λ"\n$x^$'
LOSSES = {"mtp": [3.0, 4.0, 5.0], FORMULA_ARM: [2.9, 4 - 1 / 7], "0.5": [1 / 3]}


@pytest.fixture
def runs_directory(tmp_path):
    for index, (arm, losses) in enumerate(LOSSES.items()):
        for seed, loss in enumerate(losses):
            workdir = files.resolve_path(tmp_path / f"runs/{index}/seed-{seed}")
            write_fake_run(workdir, loss, {"seed": seed})
            TrialStatus(arm, make_run_config({"seed": seed})).write(workdir)
    return tmp_path / "runs"


def read_csv(path):
    """Unquoted cells become floats, or None if they are empty."""
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file, quoting=csv.QUOTE_STRINGS))


def read_directory(directory):
    return {name: (directory / name).read_bytes() for name in files.list_directory(directory)}


@pytest.mark.parametrize("name", ["fig.png", "report.pdf", "report.html.gz", "report"])
def test_report_rejects_a_file_name_that_is_not_html(name, tmp_path, capsys):
    assert main(["report", str(tmp_path), f"--out={tmp_path / name}"]) == 1
    assert "must end in .html" in capsys.readouterr().err
    assert not any(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--formats=pdf"], "--formats needs --assets"),
        (["--assets=a", "--formats=pdf,jpg"], "one or more of pdf,png,csv, not 'pdf,jpg'"),
        (["--assets=a", "--formats="], "one or more of"),
        (["--assets="], "--assets is empty"),
        (["--assets=notes.txt"], "is a file"),
        (["--assets=report.html"], "--assets and --out both name"),
    ],
)
def test_report_rejects_invalid_asset_flags(flags, message, tmp_path, capsys, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "notes.txt").touch()
    assert main(["report", "runs", *flags]) == 1
    assert message in capsys.readouterr().err
    assert files.list_directory(tmp_path) == ["notes.txt"]


@pytest.mark.slow
def test_report_writes_figures_with_fixed_names(runs_directory, tmp_path, capsys):
    assets = tmp_path / "paper/figures"
    flags = [f"--out={tmp_path}/report.html", f"--assets={assets}", "--formats=pdf,PNG", "--json"]
    assert main(["report", str(runs_directory), *flags]) == 0
    contents = read_directory(assets)
    stems = ("loss-curves", "validation-trade-off", "validation-heads", "drafts-acceptance")
    assert set(contents) == {f"{stem}.{suffix}" for stem in stems for suffix in ("pdf", "png")}
    assert set(json.loads(capsys.readouterr().out)["assets"]) == {f"{assets}/{n}" for n in contents}
    pdf = contents["validation-heads.pdf"]
    assert b"/FontFile2" in pdf
    assert not re.search(b"/Type3|/CreationDate", pdf)
    pixels = matplotlib.image.imread(io.BytesIO(contents["validation-heads.png"]))
    assert pixels.shape[1] == 6.75 * 300


def test_report_csv_has_exact_numbers_and_escaped_text(runs_directory, tmp_path, monkeypatch):
    monkeypatch.setattr(plots, "render_figure", lambda *_: b"")
    for request in ("--limit=1", "--limit=2"):
        scores = {"@task": {"acc": {"value": -0.25}}}
        Result("tasks", request, 6, scores).write(files.resolve_path(runs_directory / "0/seed-0"))
    jaxmtp.report(runs_directory, tmp_path / "a.html", "mtp", assets=tmp_path, formats=["csv"])
    assert not list(tmp_path.glob("*.p*"))

    summary = read_csv(tmp_path / "summary.csv")
    rows = {row["arm"]: row for row in summary if row["metric"] == "next-token loss"}
    row = rows[f"'{FORMULA_ARM}"]
    losses = LOSSES[FORMULA_ARM]
    assert (row["mean"], row["seed_count"], row["baseline"]) == (sum(losses) / 2, 2, "mtp")
    for prefix, test in {
        "": stats.ttest_1samp(losses, 0),
        "difference_": stats.ttest_rel(losses, LOSSES["mtp"][:2]),
    }.items():
        low, high = test.confidence_interval()
        actual = [row[prefix + name] for name in ("ci_low", "ci_high", "margin")]
        assert actual == pytest.approx([low, high, (high - low) / 2], 1e-12)
    assert not rows["mtp"]["difference_mean"]
    assert not rows["0.5"]["margin"]

    task_rows = [row for row in summary if row["metric"] == "'@task, acc"]
    assert [row["mean"] for row in task_rows] == [-0.25, -0.25]
    assert {row["settings"] for row in task_rows} == {"'--limit=1", "'--limit=2"}
    assert len({row["table"] for row in task_rows}) == 2

    expected = {(arm, *pair) for arm in LOSSES for pair in enumerate(LOSSES[arm])}
    for name, column, selector in (
        ("runs.csv", "value", "next-token loss"),
        ("loss-curves.csv", "ntp_loss", "validation"),
    ):
        selected = [row for row in read_csv(tmp_path / name) if selector in row.values()]
        assert {(r["arm"].removeprefix("'"), r["seed"], r[column]) for r in selected} == expected


def test_legend_shows_complete_names_as_plain_text():
    arms = ["_$x^$", *(f"objective.name={name} " + "model.mtp.depth=3 " * 4 for name in "ab")]
    table = MetricTable("validation", "", {"KL at depth 1": {arm: {0: 1.0} for arm in arms}})
    with matplotlib.rc_context({"text.usetex": True}):
        figure = plots.plot_by_depth(table, {"KL": "KL"}, arms)
        plots.render_figure(figure, "pdf")
    labels = [text.get_text() for text in figure.legends[0].get_texts()]
    assert [label.split() for label in labels] == [arm.split() for arm in arms]


def test_write_assets_replaces_and_prunes_only_generated_files(tmp_path):
    directory = files.resolve_path(tmp_path)
    (directory / "user.pdf").write_bytes(b"user")
    names = ("a.pdf", "stale.pdf", "edited.pdf", "a.csv")
    write_assets(directory, dict.fromkeys(names, b"old"), ["pdf", "csv"])
    (directory / "edited.pdf").write_bytes(b"user")
    write_assets(directory, {"a.pdf": b"new"}, ["pdf"])
    expected = {"a.pdf": b"new", "a.csv": b"old", "user.pdf": b"user", "edited.pdf": b"user"}
    assert read_directory(directory) == expected
    for name in ("user.pdf", "edited.pdf"):
        with pytest.raises(jaxmtp.UserError, match=f"modified since: {name}"):
            write_assets(directory, {"a.csv": b"new", name: b"new"}, ["pdf", "csv"])
    assert read_directory(directory) == expected


def test_write_assets_recovers_from_an_interrupted_write(tmp_path, monkeypatch):
    directory = files.resolve_path(tmp_path)
    replace_contents = files.replace_contents

    def interrupt_at_second_file(path, contents):
        if path.name == "b.csv":
            raise KeyboardInterrupt
        replace_contents(path, contents)

    names = ("a.csv", "b.csv")
    write_assets(directory, dict.fromkeys(names, b"1"), ["csv"])
    with monkeypatch.context() as patch:
        patch.setattr(files, "replace_contents", interrupt_at_second_file)
        with pytest.raises(KeyboardInterrupt):
            write_assets(directory, dict.fromkeys(names, b"2"), ["csv"])
    write_assets(directory, dict.fromkeys(names, b"3"), ["csv"])
    assert read_directory(directory) == dict.fromkeys(names, b"3")
