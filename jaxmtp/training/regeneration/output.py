"""The directory of numbered output files, and the metadata from which a job resumes."""

import dataclasses
import json
from collections.abc import Mapping
from typing import Any

import msgspec
from etils import epath

from jaxmtp.errors import UserError, require
from jaxmtp.training.regeneration.results import Result
from jaxmtp.utils import files
from jaxmtp.utils.versioned import read_versioned

# Hidden, so that `data.train` skips it.
STATE_DIRECTORY = ".regeneration"
_FORMAT_VERSION = 1


@dataclasses.dataclass(frozen=True)
class _Manifest:
    settings: dict[str, Any]
    version: int = _FORMAT_VERSION


@dataclasses.dataclass(frozen=True)
class _FileMetadata:
    size: int  # Of the output file in bytes, which shows that it is complete.
    counts: dict[str, int]
    notes: list[str]


class OutputDirectory:
    def __init__(self, path: epath.Path):
        self.path = path
        self._manifest_path = path / STATE_DIRECTORY / "settings.json"

    @property
    def is_started(self) -> bool:
        return files.retry_io(self._manifest_path.exists)

    def check_usable(self) -> None:
        require(
            not self.path.exists() or self.path.is_dir(), f"--out={self.path} is not a directory."
        )
        # Read back after writing, because another shard may write other settings concurrently.
        require(
            not files.list_directory(self.path) or self.is_started,
            f"--out={self.path} is not empty, and `jaxmtp regenerate` did not write it.",
        )

    def bind_settings(self, settings: Mapping[str, Any]) -> None:
        """Stores `settings` in a new directory, or raises if they differ from the stored ones."""
        if not self.is_started:
            files.write_json(self._manifest_path, dataclasses.asdict(_Manifest(dict(settings))))
        stored = read_versioned(self._manifest_path, _Manifest, _FORMAT_VERSION).settings
        changes = [
            f"\n  {name}: stored {json.dumps(stored.get(name))}, requested {json.dumps(value)}"
            for name, value in settings.items()
            if stored.get(name) != value
        ]
        if changes:
            raise UserError(
                f"{self.path} was regenerated with other settings:{''.join(changes)}\n"
                "Restore them, or choose another --out."
            )

    def get_file_path(self, file_index: int) -> epath.Path:
        return self.path / f"{file_index:06}.jsonl"

    def read_counts(self, file_index: int) -> dict[str, int] | None:
        """None if the file is absent or truncated, so that it is generated again."""
        report = _read_state(self._get_report_path(file_index), _FileMetadata)
        if report is None:
            return None
        path = self.get_file_path(file_index)
        size = files.retry_io(lambda: path.stat().length if path.exists() else None)
        return report.counts if size == report.size else None

    def write_file(self, file_index: int, result: Result) -> None:
        report = _FileMetadata(len(result.text.encode()), result.counts, result.notes)
        # The report is first, so that every visible file has one.
        files.write_json(self._get_report_path(file_index), dataclasses.asdict(report))
        files.write_atomically(self.get_file_path(file_index), result.text)
        files.retry_io(lambda: self._get_partial_path(file_index).unlink(missing_ok=True))

    def read_partial_results(self, file_index: int) -> dict[int, Result]:
        return _read_state(self._get_partial_path(file_index), dict[int, Result]) or {}

    def write_partial_results(self, file_index: int, results: Mapping[int, Result]) -> None:
        """Saves the finished jobs of an unfinished file, by job index."""
        text = msgspec.json.encode(results).decode()
        files.write_atomically(self._get_partial_path(file_index), text)

    def delete_files_from(self, file_index: int) -> None:
        for name in files.list_directory(self.path):
            stem = name.removesuffix(".jsonl")
            if stem.isdecimal() and int(stem) >= file_index:
                (self.path / name).unlink()

    def _get_report_path(self, file_index: int) -> epath.Path:
        return self.path / STATE_DIRECTORY / f"{file_index:06}.json"

    def _get_partial_path(self, file_index: int) -> epath.Path:
        return self.path / STATE_DIRECTORY / f"{file_index:06}.partial.json"


def _read_state[T](path: epath.Path, schema: type[T]) -> T | None:
    """None for a file that is absent, or that a power failure left corrupt."""
    try:
        return msgspec.json.decode(files.retry_io(path.read_bytes), type=schema)
    except (FileNotFoundError, msgspec.DecodeError):
        return None
