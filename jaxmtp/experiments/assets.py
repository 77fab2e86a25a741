"""Writes a report's figures and CSV files to a directory that may also hold the user's files."""

import dataclasses
import functools
import hashlib
from collections.abc import Collection, Mapping

from etils import epath

from jaxmtp.errors import require
from jaxmtp.utils import files
from jaxmtp.utils.versioned import read_versioned

FORMAT_VERSION = 1
MANIFEST_FILE = ".jaxmtp-report.json"


@dataclasses.dataclass(frozen=True)
class _Manifest:
    """The files that reports wrote. A name has two digests while its file is being replaced."""

    digests: dict[str, list[str]]
    version: int = FORMAT_VERSION


def write_assets(
    directory: epath.Path, contents_by_name: Mapping[str, bytes], formats: Collection[str]
) -> None:
    """Replaces an earlier report's unmodified files of `formats`, and no other file."""
    digests = _read_generated_digests(directory)
    existing_names = {name.lower() for name in files.list_directory(directory)}
    # Lowercase, because the file system may be case-insensitive.
    conflicts = [name for name in contents_by_name if name in existing_names - digests.keys()]
    require(
        not conflicts,
        f"{directory} has files that a report did not write, or that were modified since: "
        f"{', '.join(conflicts)}. Move them, or choose another --assets.",
    )
    for name, contents in contents_by_name.items():
        digests.setdefault(name, []).append(_compute_sha256(contents))
    # The manifest is first, so that a retry can replace the files of an interrupted write.
    files.write_json(directory / MANIFEST_FILE, dataclasses.asdict(_Manifest(digests)))
    for name in digests:
        path = directory / name
        if name in contents_by_name:
            files.retry_io(functools.partial(files.replace_contents, path, contents_by_name[name]))
        elif path.suffix.removeprefix(".") in formats:  # It shows data that the report lacks.
            files.retry_io(functools.partial(path.unlink, missing_ok=True))


def _read_generated_digests(directory: epath.Path) -> dict[str, list[str]]:
    """The current digest of each file that is as a report wrote it."""
    if not (directory / MANIFEST_FILE).exists():
        return {}
    recorded = read_versioned(directory / MANIFEST_FILE, _Manifest, FORMAT_VERSION).digests
    current = {
        name: _compute_sha256(files.retry_io((directory / name).read_bytes))
        for name in files.list_directory(directory)
        if name in recorded and not (directory / name).is_dir()
    }
    return {name: [digest] for name, digest in current.items() if digest in recorded[name]}


def _compute_sha256(contents: bytes) -> str:
    return hashlib.sha256(contents).hexdigest()
