"""The names of the entries of `data.train` and `data.validation`. Imports no array library."""

import collections
import glob
import os
import re
from collections.abc import Sequence

_NAMED_ENTRY = re.compile(r"(\w[\w.-]*)=(.+)")
_WILDCARDS = re.compile(r"[*?]|\[.*?\]")
_EXTENSIONS = re.compile(r"(?<=.)(\.[A-Za-z][A-Za-z0-9]*)(\.(gz|bz2|xz|zst))?$")


def split_entry(entry: str) -> tuple[str, str]:
    """Splits `NAME=PATH`. The name is empty if the entry has none."""
    match = _NAMED_ENTRY.fullmatch(entry)
    # A relative path may contain "=" too, as the partition directory lang=en does.
    if not match or glob.glob(entry.partition("/")[0]):
        return "", entry
    return match[1], match[2]


def get_pattern(entry: str) -> str:
    return split_entry(entry)[1]


def derive_names(entries: Sequence[str]) -> list[str]:
    """Each entry's explicit name, or else the shortest suffix of its path that is unique."""
    candidates = list(map(_list_candidates, entries))
    counts = collections.Counter(name for names in candidates for name in set(names))
    return [
        split_entry(entry)[0]
        or next((name for name in names if counts[name] == 1), f"{names[0]}_{index}")
        for index, (entry, names) in enumerate(zip(entries, candidates, strict=True))
    ]


def _list_candidates(entry: str) -> list[str]:
    name, pattern = split_entry(entry)
    if name:
        return [name]
    path = pattern.partition("://")[2] or os.path.abspath(pattern)
    *directories, file_name = path.rstrip("/").split("/")
    stem = file_name if os.path.isdir(pattern) else _EXTENSIONS.sub("", file_name)
    parts = list(filter(None, map(_sanitize_name, [*directories, stem]))) or ["data"]
    suffixes = ["_".join(parts[-count:]) for count in range(1, len(parts) + 1)]
    return [*suffixes, _sanitize_name(file_name) or "data"]


def _sanitize_name(text: str) -> str:
    return re.sub(r"[^\w.-]+", "_", _WILDCARDS.sub("", text)).strip("._-")
