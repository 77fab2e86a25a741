"""Finds the files that paths, directories, globs and URLs name."""

import contextlib
import dataclasses
import functools
import os
import posixpath
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import fsspec

from jaxmtp.data.source_names import get_pattern
from jaxmtp.errors import UserError, require
from jaxmtp.utils.retries import retry_call

type Patterns = str | os.PathLike[str] | Sequence[str | os.PathLike[str]]

_IGNORED_NAMES = ("README.md", "_SUCCESS", "Thumbs.db", "desktop.ini")
# With a tokenizer.json, these identify a run or a token store inside a corpus's directory.
_JAXMTP_MARKER_FILES = ("run.json", "tokens.json", "unfinished.json")
_FORMAT_ALIASES = {".ndjson": ".jsonl", ".jsonlines": ".jsonl", ".jl": ".jsonl", ".pq": ".parquet"}
_FORMAT_ALIASES |= dict.fromkeys((".arrows", ".feather", ".ipc"), ".arrow")
# The data files of `datasets.save_to_disk`, and the other files that the library writes there.
_DATASET_SHARD = re.compile(r"data-\d+-of-\d+\.arrow")
_DATASET_METADATA = re.compile(r"state\.json|dataset_info\.json|cache-.*\.arrow")
# The part numbers that log rotation, `split` and data pipelines append to a file name.
_PART_SUFFIX = re.compile(r"(?:[._-](?:\d+|of|part\d*|shard\d*))+$")
_LIST_TIMEOUT_SECONDS = 60
_VERSION_KEYS = ("blob_id", "etag", "ETag", "mtime")  # The name depends on the filesystem.


@dataclasses.dataclass(frozen=True)
class SourceFile:
    filesystem: fsspec.AbstractFileSystem
    path: str
    size: int
    version: str  # Changes when the contents do.

    @property
    def identity(self) -> tuple[str, int, str]:
        return self.path, self.size, self.version

    @property
    def location(self) -> str:
        """The canonical path, with symlinks resolved."""
        is_local = "file" in self.filesystem.protocol
        return os.path.realpath(self.path) if is_local else self.path

    @property
    def extension(self) -> str:
        """The extension without any compression suffix."""
        return posixpath.splitext(self._uncompressed_name)[1]

    @property
    def format(self) -> str:
        """The canonical extension for the file's contents, ignoring any part number after it."""
        extension = posixpath.splitext(_PART_SUFFIX.sub("", self._uncompressed_name))[1]
        return _FORMAT_ALIASES.get(extension, extension)

    @property
    def _uncompressed_name(self) -> str:
        name = posixpath.basename(self.path).lower()
        return posixpath.splitext(name)[0] if fsspec.utils.infer_compression(name) else name

    def open(self, mode: str = "rt") -> Any:
        is_archive = self.format in (".tar", ".tgz", ".7z") or self.path.lower().endswith(".zip")
        require(not is_archive, "it is an archive. Unpack it first.")
        encoding = "utf-8-sig" if mode == "rt" else None
        return fsspec.core.OpenFile(self.filesystem, self.path, mode, "infer", encoding)


@contextlib.contextmanager
def add_file_context(file: SourceFile) -> Iterator[None]:
    """Converts an error in reading `file` to a `UserError` that names it."""
    try:
        yield
    except UnicodeDecodeError as error:
        raise UserError(
            f"{file.path} is not UTF-8 text. Save it as UTF-8, or exclude it."
        ) from error
    except Exception as error:  # Each filesystem and each decompressor has its own errors.
        raise UserError(f"{file.path}: {error}") from error


def normalize_patterns(patterns: Patterns) -> tuple[str, ...]:
    pattern_list = [patterns] if isinstance(patterns, str | os.PathLike) else patterns
    return tuple(os.fspath(pattern) for pattern in pattern_list)


def is_remote(pattern: str) -> bool:
    return fsspec.utils.get_protocol(pattern) not in ("file", "local")


def find_files(patterns: Patterns, field: str) -> list[SourceFile]:
    """The files named by paths, directories, globs or URLs, each once and in a fixed order."""
    files_by_path: dict[str, SourceFile] = {}
    for pattern in map(get_pattern, normalize_patterns(patterns)):
        try:
            matches = retry_call(functools.partial(_match_pattern, pattern), _LIST_TIMEOUT_SECONDS)
        except Exception as error:  # Each filesystem has its own errors.
            raise UserError(f"{field}: cannot list {pattern}: {error}") from error
        require(matches, f"{field}: no files match {pattern}.")
        files_by_path |= {file.path: file for file in _drop_dataset_metadata(matches, field)}
    return list(files_by_path.values())


def _drop_dataset_metadata(matches: list[SourceFile], field: str) -> Iterator[SourceFile]:
    """Keeps only the data files of a directory that `datasets.save_to_disk` wrote."""
    paths = [posixpath.split(file.path) for file in matches]
    datasets = {directory for directory, name in paths if _DATASET_SHARD.fullmatch(name)}
    for file, (directory, name) in zip(matches, paths, strict=True):
        if name == "dataset_dict.json" and datasets:
            splits = sorted(path for path in datasets if posixpath.dirname(path) == directory)
            require(
                len(splits) <= 1,
                f"{field}: {directory} has several splits. Name one of {', '.join(splits)}.",
            )
        elif not (directory in datasets and _DATASET_METADATA.fullmatch(name)):
            yield file


def _match_pattern(pattern: str) -> list[SourceFile]:
    filesystem, path = fsspec.core.url_to_fs(pattern)
    path = path if is_remote(pattern) else posixpath.normpath(path)
    # An existing path is literal, even if it contains glob characters.
    if filesystem.exists(path):
        return list(_walk_files(filesystem, path))
    literal_prefix = posixpath.dirname(re.split(r"[*?\[]", path)[0])

    @functools.cache
    def is_content(match: str) -> bool:
        """Whether a walk from `literal_prefix` would reach it."""
        directory, name = posixpath.split(match.rstrip("/"))
        is_included = _is_content(name) or name == posixpath.basename(path)
        if len(directory) <= len(literal_prefix):
            return is_included
        return is_included and is_content(directory) and not is_jaxmtp_directory(directory)

    is_jaxmtp_directory = functools.cache(
        lambda directory: _is_jaxmtp_directory(_list_entries(filesystem, directory))
    )
    matches = filter(is_content, sorted(filesystem.glob(path)))
    return [file for match in matches for file in _walk_files(filesystem, match)]


def _walk_files(filesystem: fsspec.AbstractFileSystem, path: str) -> Iterator[SourceFile]:
    if not filesystem.isdir(path):
        yield SourceFile(filesystem, path, *_get_size_and_version(filesystem.info(path)))
        return
    entries = _list_entries(filesystem, path)
    for name in () if _is_jaxmtp_directory(entries) else filter(_is_content, entries):
        if entries[name].rstrip("/") != path:  # A bucket may list a directory as its own entry.
            yield from _walk_files(filesystem, entries[name])


def _list_entries(filesystem: fsspec.AbstractFileSystem, directory: str) -> dict[str, str]:
    """Maps each entry's name to its path."""
    paths = sorted(filesystem.ls(directory, detail=False))
    return {posixpath.basename(path.rstrip("/")): path for path in paths}


def _is_jaxmtp_directory(names: Collection[str]) -> bool:
    return "tokenizer.json" in names and any(name in names for name in _JAXMTP_MARKER_FILES)


def _is_content(name: str) -> bool:
    """Whether `name` is corpus content, and not a hidden or tool-generated file."""
    return not name.startswith((".", "__pycache__", "__MACOSX")) and name not in _IGNORED_NAMES


def _get_size_and_version(info: Mapping[str, Any]) -> tuple[int, str]:
    return info["size"], str(next(filter(None, map(info.get, _VERSION_KEYS)), None))
