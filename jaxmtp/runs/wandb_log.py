"""Mirrors a run's metrics to Weights & Biases."""

import contextlib
import dataclasses
from collections.abc import Iterator

from etils import epath

from jaxmtp.config.schema import Config
from jaxmtp.errors import UserError
from jaxmtp.parallel import distributed
from jaxmtp.runs.metrics_log import MetricsCallback, MetricsRecord, Split, flatten_record
from jaxmtp.utils import files

FILE = "wandb.json"


@contextlib.contextmanager
def open_wandb_run(
    config: Config, workdir: epath.Path, name: str
) -> Iterator[list[MetricsCallback]]:
    """Yields its callback, or none if it is disabled. A resume continues the same W&B run."""
    if not (config.wandb_project and distributed.is_primary_process()):
        yield []
        return
    try:
        import wandb
    except ImportError as error:
        raise UserError("wandb_project needs the wandb extra: pip install 'wandb>=0.22'") from error
    try:
        run = wandb.init(
            project=config.wandb_project,
            name=name,
            id=files.read_json(workdir / FILE)["id"] if (workdir / FILE).exists() else None,
            resume="allow",
            dir=None if files.is_in_bucket(workdir) else str(workdir),
            config=dataclasses.asdict(config),
            reinit="create_new",
            settings=wandb.Settings(console="off"),
        )
    except wandb.errors.Error as error:
        raise UserError(f"Weights & Biases failed to start: {error}") from error
    files.write_json(workdir / FILE, {"id": run.id})
    # W&B's own step cannot go back, which a resume from an earlier checkpoint does.
    run.define_metric("*", step_metric="step")

    def log_record(split: Split, record: MetricsRecord) -> None:
        run.log({"step": record["step"], **flatten_record(split, record)})

    with run:
        yield [log_record]
