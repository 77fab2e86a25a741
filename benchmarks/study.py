"""Compares objectives, loss weights and drafters on any corpus. Rerunning it resumes.

It writes OUT/PART.html and OUT/study.png, and prints the tables of docs/study.md.
"""

import argparse
import json
import os
import shlex
import sys
from pathlib import Path

from matplotlib.figure import Figure

import jaxmtp
from benchmarks import study_arms
from benchmarks.tables import format_markdown_table
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import reading
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.sources import SourceFile, find_files
from jaxmtp.experiments import metric_tables
from jaxmtp.experiments.arms import find_arms
from jaxmtp.experiments.report import format_estimate
from jaxmtp.main import main as run_cli

PARTS = ("objectives", "weights", "drafters")
TOP_N_FRACTION = 0.08  # Of the vocabulary, as in MTP-D.
ARMS = {
    "mtp": ["objective.name=mtp"],
    "soft_mtp": ["objective.name=soft_mtp"],
    "ntp": ["objective.name=ntp"],
    "kl_mtp": ["objective.name=kl_mtp"],
    "mtp_d": ["objective.name=mtp_d"],
    "log_acceptance": ["objective.name=kl_mtp", "objective.divergence=log_acceptance"],
    "half_residual": ["objective.residual=0.5"],
    "fading_residual": ["objective.residual=1", "objective.residual_schedule=(0,1),(1,0)"],
}
LOOPED_ARMS = ("mtp", "mtp_d")
# MTP-D's extension: copies of the three modules, trained on 20% of the tokens.
# All other parameters are frozen.
EXTENSION_OVERRIDES = [
    "model.mtp.depth=6",
    "optimizer.warmup=0",
    "freeze=trunk,head_1,head_2,head_3",
]
PROMPTS_PER_FILE = 12
PROMPT_CHARACTERS = 400
LOSS_METRIC = metric_tables.NEXT_TOKEN_LOSS
KL_METRIC = "KL, mean of 3 heads"


def write_prompts(file: SourceFile, output_path: Path) -> Path:
    """Writes evenly spaced passages of a held-out `file`, regardless of its document count."""
    text = "\n".join(
        example_text
        for example in reading.read_examples(file, Normalizer(DataConfig()))
        for example_text in example.get_texts()
    )
    starts = (len(text) * index // PROMPTS_PER_FILE for index in range(PROMPTS_PER_FILE))
    records = (json.dumps({"prompt": text[start : start + PROMPT_CHARACTERS]}) for start in starts)
    output_path.parent.mkdir(parents=True, exist_ok=True)
    if not output_path.exists():  # Results are comparable only if the prompt file is unchanged.
        output_path.write_text("\n".join(records) + "\n")
    return output_path


def run_sweeps(flags: argparse.Namespace) -> int:
    train_files = find_files(flags.train, "--train")
    validation_files = find_files(flags.validation, "--validation")
    prompts = [
        str(write_prompts(file, flags.out / "prompts" / f"{index}-{Path(file.path).stem}.jsonl"))
        for index, file in enumerate(validation_files)
    ]
    config = resolve_config(flags.config, {"steps": str(flags.steps)} if flags.steps else {})
    shared_arguments = [
        *("sweep", f"--config={flags.config}", f"--jobs={flags.jobs}"),
        *("--seeds", *map(str, flags.seeds), f"--config.steps={config.steps}"),
        f"--config.data.train={[file.path for file in train_files]}",
        # One source, because each source adds its own validation batches.
        f"--config.data.validation={[f'held_out={file.path}' for file in validation_files]}",
        f"--config.data.weights={[1] * len(train_files)}",
    ]

    def run_sweep(name: str, arms: dict[str, list[str]], draft: int, *others: str) -> int:
        decoding_flags = [f"--draft={draft}", "--temperature=1", "--prompt_tokens=32"]
        evaluation = shlex.join(["--prompts", *prompts, *decoding_flags, "--max_tokens=96"])
        arguments = [f"--out={flags.out / name}", *[f"--evaluate={evaluation}"] * bool(draft)]
        for arm, overrides in arms.items():
            arguments += ["--arm", arm, *overrides]
        return run_cli([*shared_arguments, *arguments, *others])

    statuses = []
    if "objectives" in flags.parts:
        top_n = str(round(TOP_N_FRACTION * config.model.vocab_size))
        data = [file.path for file in validation_files]
        diagnosis = shlex.join(["--batches=48", "--top_n", "10", top_n, "--data", *data])
        mtp_d = ["objective.name=mtp_d", f"objective.top_n={top_n}"]
        # Six drafts from three modules: the last three depths are looped, with no training.
        statuses.append(
            run_sweep("objectives", ARMS | {"mtp_d": mtp_d}, 6, f"--diagnose={diagnosis}")
        )
        extension = [*mtp_d, *EXTENSION_OVERRIDES, f"steps={config.steps // 5}"]
        looped_arms = {
            f"{name}_extended": [
                f"init_from={flags.out}/objectives/{name}/seed-{{seed}}",
                *extension,
            ]
            for name in LOOPED_ARMS
        }
        statuses.append(run_sweep("looping", looped_arms, 6))
    if "weights" in flags.parts:
        statuses.append(run_sweep("weights", study_arms.WEIGHT_ARMS, 0))
    if "drafters" in flags.parts:
        trunk_arms, final_arms = study_arms.create_drafter_arms(config, flags.out / "trunks")
        statuses.append(run_sweep("trunks", trunk_arms, 0))
        statuses.append(run_sweep("drafters", final_arms, config.model.mtp.depth))
    return max(statuses)


def format_table(
    table: metric_tables.MetricTable, names: list[str], arms: list[str], baseline: str = ""
) -> str:
    def format_cell(name: str, arm: str) -> str:
        if baseline in ("", arm) or not (value := table.get_difference(name, arm, baseline)):
            return format_estimate(mean) if (mean := table.get_mean(name, arm)) else ""
        return ("**{}**" if value.excludes_zero else "{}").format(format_estimate(value, "+"))

    return format_markdown_table(
        [{"": arm} | {name: format_cell(name, arm) for name in names} for arm in arms]
    )


def print_tables(
    validation: metric_tables.MetricTable,
    drafts: metric_tables.MetricTable,
    diagnostics: metric_tables.MetricTable,
) -> None:
    arms = list(ARMS)
    acceptance_metrics = [f"CAR at depth {depth}" for depth in (1, 3, 4, 6)]
    head_metrics = [
        KL_METRIC,
        "TV, mean of 3 heads",
        "loss, mean of 3 heads",
        metric_tables.EXPECTED_LENGTH,
    ]
    gradient_metrics = [
        f"g_{component}'s {metric}"
        for metric in ("SNR", "step probe")
        for component in ("KL", "res")
    ]
    gradient_metrics += ["g_res's share by norm", "g_res's share by projection"]
    print(format_table(validation, [LOSS_METRIC, *head_metrics], arms, "mtp"))
    print(
        format_table(
            validation,
            [LOSS_METRIC, KL_METRIC],
            ["soft_mtp", "kl_mtp", "log_acceptance"],
            "soft_mtp",
        )
    )
    print(
        format_table(
            drafts, [*acceptance_metrics, "tokens per round"], drafts.filter_arms(arms), "mtp"
        )
    )
    for name in LOOPED_ARMS:
        print(
            format_table(
                drafts, [*acceptance_metrics, "tokens per round"], [name, f"{name}_extended"], name
            )
        )
    coverage_metrics = [name for name in diagnostics.values if name.startswith("mass in the top")]
    print(format_table(diagnostics, gradient_metrics, ["mtp", "soft_mtp"]))
    print(format_table(diagnostics, ["effective rank", *coverage_metrics], arms, "soft_mtp"))


def plot_differences(
    validation: metric_tables.MetricTable, drafts: metric_tables.MetricTable
) -> Figure:
    arms = [arm for arm in ARMS if arm != "mtp"][::-1]
    panels = {
        "Next-token loss\n(left is better)": (validation, LOSS_METRIC),
        "The heads' KL to the trunk\n(left is better)": (validation, KL_METRIC),
        "Tokens per round, with 6 drafts\n(right is better)": (drafts, "tokens per round"),
    }
    figure = Figure((9, 3.1), layout="constrained")
    for axes, (title, (table, name)) in zip(
        figure.subplots(1, 3, sharey=True), panels.items(), strict=True
    ):
        for index, arm in enumerate(arms):
            if value := table.get_difference(name, arm, "mtp"):
                color = "tab:blue" if value.excludes_zero else "0.6"
                axes.errorbar(value.mean, index, xerr=value.margin, fmt="o", color=color)
        axes.axvline(0, color="black", linewidth=0.8)
        axes.set(yticks=range(len(arms)), yticklabels=arms)
        axes.set_title(title, fontsize=10)
        axes.spines[["top", "right", "left"]].set_visible(False)
        axes.tick_params(left=False)
        axes.locator_params("x", nbins=4)
    figure.supxlabel("Difference from MTP at the same seed, with 95% intervals", fontsize=10)
    return figure


def summarize_part(out: Path, part: str) -> None:
    directories = [out / part, *[out / "looping"] * (part == "objectives")]
    baseline = {"objectives": "mtp", "weights": "mtp", "drafters": "soft_mtp_heads"}[part]
    jaxmtp.report(directories, out / f"{part}.html", baseline=baseline)
    arms = find_arms(directories)
    # For each kind, the table with the most arms wins, since manual evaluations add tables.
    all_tables = sorted(metric_tables.build_tables(arms), key=lambda t: len(t.filter_arms(arms)))
    tables = {table.kind: table for table in all_tables}
    validation = tables[metric_tables.VALIDATION]
    names = [LOSS_METRIC, metric_tables.EXPECTED_LENGTH]
    if part == "objectives":
        print_tables(validation, tables["prompts"], tables["diagnostics"])
        plot_differences(validation, tables["prompts"]).savefig(out / "study.png", dpi=130)
    elif part == "weights":
        for suffix in study_arms.WEIGHT_SETTINGS:
            pair = [f"mtp{suffix}", f"soft_mtp{suffix}"]
            print(format_table(validation, [*names, "KL at depth 1"], pair, pair[0]))
    else:
        for table, metrics in (validation, names), (tables["prompts"], ["tokens per round"]):
            print(format_table(table, metrics, list(arms), baseline))
            print(format_table(table, metrics, ["ntp_drafter", "soft_mtp_drafter"], "ntp_drafter"))


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--train", nargs="+", required=True, help="files are weighted equally")
    parser.add_argument("--validation", nargs="+", required=True)
    parser.add_argument("--out", type=lambda path: Path(path).absolute(), default="runs/study")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int, default=os.cpu_count(), help="use 1 on an accelerator")
    parser.add_argument("--config", default="study", help="study, or study_30m on an accelerator")
    parser.add_argument("--steps", type=int, help="default: the config's")
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    flags = parser.parse_args()
    try:
        if exit_status := run_sweeps(flags):
            return exit_status
        for part in flags.parts:
            summarize_part(flags.out, part)
    except jaxmtp.UserError as error:
        sys.exit(str(error))
    return 0


if __name__ == "__main__":
    sys.exit(main())
