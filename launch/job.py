"""Local validation of a training job, before any billable resource is created."""

import argparse
import os
from collections.abc import Sequence
from pathlib import Path

from jaxmtp.config.parsing import list_presets, resolve_config
from jaxmtp.errors import require
from jaxmtp.main import parse_arguments
from launch import tokens

REPOSITORY_ROOT = Path(__file__).resolve().parent.parent
STOPPED_EXIT_STATUS = 75  # The trainer's exit status after it checkpoints for a restart.


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--dry-run",
        action="store_true",
        help="print the commands or manifest, without network access",
    )
    parser.add_argument(
        "trainer", nargs="+", metavar="ARGUMENT", help="after --, the arguments of jaxmtp.main"
    )


def validate_job(trainer_arguments: Sequence[str], dry_run: bool) -> None:
    """Raises `UserError` if the job needs more than the uploaded code and gs:// paths."""
    flags = parse_arguments(trainer_arguments)
    require(
        flags.subcommand == "train",
        f"Only the train subcommand can be launched. Got {flags.subcommand}.",
    )
    require(
        (flags.workdir or "").startswith("gs://"),
        "--workdir must be a gs:// directory, which is shared by all hosts and persistent.",
    )
    require(
        flags.config in list_presets() or os.path.normpath(flags.config).startswith("configs/"),
        f"--config={flags.config} is not uploaded to the hosts. "
        "Put it in configs/, as --config=configs/NAME.py.",
    )
    config = resolve_config(flags.config, flags.settings)
    model_paths = config.init_from, config.init_drafter, config.resume_from, config.data.tokenizer
    for path in (*model_paths, *config.evaluation.prompts):
        require(
            not (path.startswith(("runs/", "/", ".", "~")) or os.path.exists(path)),
            f"The hosts cannot read {path}, which is a local path. Copy it to a gs:// directory.",
        )
    for field, reference in config.user_code.items():
        package = reference.partition(":")[0].partition(".")[0]
        is_local = os.path.exists(package) or os.path.exists(f"{package}.py")
        require(
            package in ("configs", "jaxmtp") or not is_local,
            f"{field}={reference} is not uploaded to the hosts. Put its file in configs/, and "
            "name it as configs.MODULE:NAME.",
        )
    require(
        not (config.wandb_project or config.evaluation.tasks),
        "The hosts have only the gcs extra, so wandb_project and evaluation.tasks must be empty.",
    )
    tokens.check_data_config(config.data)
    if not dry_run:
        tokens.check_stores_complete(config.data)
