"""run.json: a run's metadata, and the checks that a config may resume it."""

import dataclasses
import os
from typing import Self

from etils import epath

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import Config, Kernel, diff_configs
from jaxmtp.errors import UserError, require
from jaxmtp.runs.provenance import Provenance
from jaxmtp.utils import files
from jaxmtp.utils.versioned import read_versioned

FORMAT_VERSION = 2
_FILE = "run.json"
# Fields that change a run's parameters by rounding at most.
RESULT_INVARIANT_FIELDS = (
    "accumulate",
    "kernel",
    "deterministic",
    "log_every",
    "checkpoint_every",
    "keep_checkpoints",
    "keep_every",
    "validate_every",
    "validation_batches",
    "profile_steps",
    "sample_prompt",
    "name",
    "wandb_project",
    "evaluation.",
    "model.context_length",
    "model.stop_tokens",
    "model.attention",
    "model.remat",
    "mesh.",
)
# The fields that a resume may change: all but the model, the batches and the objective.
_RESUME_MUTABLE_FIELDS = (
    *RESULT_INVARIANT_FIELDS,
    "steps",
    "optimizer.learning_rate",
    "optimizer.final_learning_rate",
    "optimizer.schedule",
    "optimizer.warmup",
    "optimizer.decay",
    "optimizer.clip_norm",
)
_AUTOTUNE_INPUT_FIELDS = ("accumulate", "kernel", "model.attention", "model.remat", "mesh.")
# The token digest is compared instead of these and data.train, so that a corpus may move.
_DATA_LOCATION_FIELDS = ("data.validation", "data.cache")


@dataclasses.dataclass(frozen=True)
class ResolvedSettings:
    """The resolved values of `auto` fields. Both affect rounding, so a resume must reuse them."""

    devices: str  # The devices that they were resolved for.
    kernel: Kernel
    accumulate: int


@dataclasses.dataclass(frozen=True)
class RunMetadata:
    config: Config
    data_digest: str
    max_tokens: int  # The corpus's truncation point, so a longer run has the same batches.
    choices: ResolvedSettings
    # The token store format whose rules determine its batches. Format 1 had no such key.
    data_version: int = 1
    stop_tokens: tuple[int, ...] = ()  # The ids that end a reply in the trunk's training data.
    # The parts that are stored once, in frozen/, and not in the checkpoints. Format 1 had none.
    frozen_parts: tuple[str, ...] = ()
    frozen_checksum: int | None = None  # Ties frozen/ to this run. It is set after that is written.
    name: str = ""
    provenance: tuple[Provenance, ...] = ()  # One for each version of the code that trained it.
    keep_periods: tuple[int, ...] = ()  # Each value of `keep_every` so far.
    version: int = FORMAT_VERSION

    @property
    def trained_model(self) -> ModelConfig:
        return add_stop_tokens(self.config, self.stop_tokens).trained_model

    @staticmethod
    def exists(workdir: epath.Path) -> bool:
        return (workdir / _FILE).exists()

    @classmethod
    def read(cls, workdir: epath.Path) -> Self:
        return read_versioned(workdir / _FILE, cls, FORMAT_VERSION)

    def write(self, workdir: epath.Path) -> None:
        files.write_json(workdir / _FILE, dataclasses.asdict(self))

    def check_settings(self, config: Config, workdir: epath.Path) -> None:
        # With regenerated data, data.train is not read again, so its digest cannot be compared.
        location_fields = (
            _DATA_LOCATION_FIELDS
            if config.data.own_tokens
            else ("data.train", *_DATA_LOCATION_FIELDS)
        )
        _raise_if_changed(
            workdir,
            diff_configs(self.config, config, ignored=_RESUME_MUTABLE_FIELDS + location_fields),
        )

    def list_changes(self, config: Config) -> list[str]:
        return diff_configs(self.config, config)

    def can_reuse_resolved_settings(self, config: Config, devices: str) -> bool:
        """Whether the stored `choices` are valid for `config` and `devices`."""
        changed = any(
            change.startswith(_AUTOTUNE_INPUT_FIELDS) for change in self.list_changes(config)
        )
        return devices == self.choices.devices and not changed

    def check_data(self, config: Config, digest: str, workdir: epath.Path) -> None:
        if digest != self.data_digest:
            changes = diff_configs(self.config, config, ignored=_RESUME_MUTABLE_FIELDS)
            _raise_if_changed(workdir, changes or ["data.train: the text in its files has changed"])


def add_stop_tokens(config: Config, stop_tokens: tuple[int, ...]) -> Config:
    merged = tuple(dict.fromkeys(config.model.stop_tokens + stop_tokens))
    return dataclasses.replace(config, model=dataclasses.replace(config.model, stop_tokens=merged))


def check_workdir_unused(workdir: epath.Path, names: tuple[str, ...]) -> None:
    """Raises if `workdir` is not a run but has files that a run would overwrite."""
    if not files.is_in_bucket(workdir):
        existing_ancestor = next(path for path in (workdir, *workdir.parents) if path.exists())
        is_writable = existing_ancestor.is_dir() and os.access(existing_ancestor, os.W_OK)
        require(
            is_writable,
            f"The workdir {workdir} cannot be created: {existing_ancestor} is not a writable "
            "directory.",
        )
    conflicts = [name for name in names if (workdir / name).exists()]
    require(
        not conflicts,
        f"{workdir} is not a jaxmtp run, but contains {', '.join(conflicts)}. "
        "Choose another --workdir.",
    )


def _raise_if_changed(workdir: epath.Path, changes: list[str]) -> None:
    if changes:
        raise UserError(
            f"{workdir} holds a different run:\n  " + "\n  ".join(changes) + "\n"
            "Choose another --workdir. To start from its weights, add --config.init_from."
        )
