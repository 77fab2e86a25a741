"""Finds runs, and groups those that differ only in their seed."""

import collections
import dataclasses
import os
import re
from collections.abc import Iterator, Sequence

from etils import epath

from jaxmtp.config.schema import Config, diff_configs
from jaxmtp.errors import UserError, require
from jaxmtp.experiments.status import TrialStatus
from jaxmtp.runs import checkpoints, metadata
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.runs.metrics_log import FILES, MetricsRecord, read_metrics
from jaxmtp.runs.provenance import Provenance
from jaxmtp.runs.results import Result, read_results
from jaxmtp.utils import files


@dataclasses.dataclass(frozen=True)
class Run:
    directory: epath.Path
    config: Config
    status: TrialStatus | None  # None unless a sweep created it.
    data_digest: str | None  # None if it failed before opening its data.
    step: int  # Of its latest checkpoint.
    train: list[MetricsRecord]
    validation: list[MetricsRecord]
    evaluation: list[MetricsRecord]
    results: list[Result]
    provenance: tuple[Provenance, ...]

    @classmethod
    def read(cls, directory: epath.Path) -> "Run":
        status = TrialStatus.read(directory)
        run_metadata = RunMetadata.read(directory) if RunMetadata.exists(directory) else None
        config_source = run_metadata or status
        assert config_source
        step = checkpoints.get_latest_step(directory)
        digest = run_metadata.data_digest if run_metadata else None
        train, validation, evaluation = (read_metrics(directory, split) for split in FILES)
        return cls(
            directory,
            config_source.config,
            status,
            digest,
            step,
            train,
            validation,
            evaluation,
            read_results(directory, step),
            run_metadata.provenance if run_metadata else (),
        )

    @property
    def is_finished(self) -> bool:
        return self.step == self.config.steps

    @property
    def state(self) -> str:
        progress = (
            "finished" if self.is_finished else f"at step {self.step:,} of {self.config.steps:,}"
        )
        failure = self.status and self.status.failure
        return f"{progress}, and failed in {failure}" if failure else progress


type Arms = dict[str, list[Run]]


def find_arms(paths: Sequence[str | os.PathLike[str]]) -> Arms:
    directories: dict[epath.Path, None] = {}
    for path in paths:
        workdirs = list(_find_workdirs(files.resolve_path(path)))
        require(workdirs, f"{path} contains no runs.")
        directories |= dict.fromkeys(workdirs)
    runs = list(map(Run.read, directories))
    _require_one_corpus(runs)

    groups: list[list[Run]] = []
    for run in runs:
        candidates = [g for g in groups if _is_same_arm(g[0], run) and not _is_relabeled(g, run)]
        candidates.sort(key=lambda g: g[0].config.name != run.config.name)
        if not (group := next(iter(candidates), [])):
            groups.append(group)
        if duplicate := next(
            (other for other in group if other.config.seed == run.config.seed), None
        ):
            raise UserError(
                f"{duplicate.directory} and {run.directory} have the same config and seed, so "
                "they are not independent samples. Exclude one or, if they differ in some other "
                "way, give each its own --config.name."
            )
        group.append(run)
    return dict(zip(_name_arms([group[0] for group in groups]), groups, strict=True))


def _name_arms(runs: Sequence[Run]) -> list[str]:
    """Names each arm after its first run, with enough of its path to be unique."""
    common_path = os.path.commonpath([str(run.directory.parent.parent) for run in runs])
    candidates = [
        (
            run.status.arm if run.status else run.config.name or run.directory.name,
            os.path.relpath(run.directory.parent if run.status else run.directory, common_path),
            str(run.directory),
        )
        for run in runs
    ]
    name_counts = collections.Counter(name for names in candidates for name in set(names))
    return [
        next((name for name in names if name_counts[name] == 1), names[-1]) for names in candidates
    ]


def _find_workdirs(directory: epath.Path) -> Iterator[epath.Path]:
    if not directory.is_dir():
        return
    if RunMetadata.exists(directory) or TrialStatus.read(directory):
        yield directory.resolve()
        return
    for name in sorted(files.list_directory(directory)):
        yield from _find_workdirs(directory / name)


def _is_relabeled(group: Sequence[Run], run: Run) -> bool:
    """Whether `run` repeats a seed of `group` under another name, which makes it another arm."""
    return any(o.config.seed == run.config.seed and o.config.name != run.config.name for o in group)


def _is_same_arm(a: Run, b: Run) -> bool:
    has_code = a.provenance and b.provenance and not (a.status and b.status)
    if has_code and a.provenance[-1].user_code != b.provenance[-1].user_code:
        return False
    ignored: tuple[str, ...] = ("seed", *metadata.RESULT_INVARIANT_FIELDS)
    # Each seed's cooldown has its own source run.
    steps = [re.search(r"(/checkpoints/\d+)/?$", run.config.resume_from) for run in (a, b)]
    if steps[0] and steps[1] and steps[0][1] == steps[1][1]:
        ignored += ("resume_from",)
    if not (a.status and b.status):
        return not (a.status or b.status or diff_configs(a.config, b.config, ignored))
    ignored += a.status.by_seed if a.directory.parent == b.directory.parent else ()
    # Compare the trained configs too, since a manual resume can change them.
    pairs = [(a.status.config, b.status.config)]
    pairs += [(a.config, b.config)] if a.data_digest and b.data_digest else []
    return a.status.arm == b.status.arm and not any(diff_configs(*pair, ignored) for pair in pairs)


def _require_one_corpus(runs: Sequence[Run]) -> None:
    started = [run for run in runs if run.data_digest]
    for run in started:
        require(
            run.data_digest == started[0].data_digest,
            f"{started[0].directory} and {run.directory} cannot be compared: they were trained on "
            "different data, or with different tokenizers. Report on them separately.",
        )
