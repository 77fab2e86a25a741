"""Decides which files an export may replace, and replaces them."""

import contextlib
import json
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path

from etils import epath

from jaxmtp.data import frequencies, tokenizer
from jaxmtp.errors import require
from jaxmtp.hf import config_json, model_card, tensors
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils import files

_STAGING_PREFIX = ".unfinished-export-"
_WEIGHT_PATTERNS = ("model.safetensors", "model-*-of-*.safetensors", tensors.INDEX_FILE)
# Every file that an export writes, or that a loader would combine with those.
_MODEL_PATTERNS = (
    *config_json.FILES,
    *_WEIGHT_PATTERNS,
    *tokenizer.FILES,
    frequencies.FILE,
    *(f"{tensors.DRAFT_DIRECTORY}/{name}" for name in ("config.json", *_WEIGHT_PATTERNS)),
)


def check_output_directory(directory: epath.Path, overwrite: bool) -> None:
    require(
        not files.is_in_bucket(directory),
        "Export writes to a local directory. Copy it to the bucket afterwards.",
    )
    require(directory.is_dir() or not directory.exists(), f"{directory} is not a directory.")
    require(
        not RunMetadata.exists(directory), f"{directory} is a run's workdir. Choose another --out."
    )
    local_directory = Path(directory)
    conflicts = [*local_directory.glob(model_card.FILE), *_find_model_files(local_directory)]
    names = ", ".join(str(file.relative_to(local_directory)) for file in conflicts)
    require(
        not conflicts or _is_export(local_directory),
        f"{directory} is not an earlier jaxmtp export, so its {names} cannot be replaced, even "
        "with --overwrite. Move those files, or choose another --out.",
    )
    require(
        overwrite or not files.list_directory(directory),
        f"{directory} is not empty. Add --overwrite to export into it.",
    )


@contextlib.contextmanager
def stage_export(directory: epath.Path) -> Iterator[epath.Path]:
    """Yields an empty directory, whose files replace the export in `directory` on success."""
    directory.mkdir(parents=True, exist_ok=True)
    for stale_directory in Path(directory).glob(f"{_STAGING_PREFIX}*"):
        shutil.rmtree(stale_directory)
    with tempfile.TemporaryDirectory(prefix=_STAGING_PREFIX, dir=directory) as staging:
        yield epath.Path(staging)
        _replace_files(Path(staging), Path(directory))


def _is_export(directory: Path) -> bool:
    """An interrupted export has a model card and no config.json."""
    card_file = directory / model_card.FILE
    config_file = directory / "config.json"
    if not (card_file.is_file() and model_card.is_model_card(card_file.read_bytes())):
        return False
    try:
        return not config_file.exists() or "model_type" in json.loads(config_file.read_bytes())
    except (TypeError, ValueError):
        return False


def _find_model_files(directory: Path) -> list[Path]:
    """The top-level config.json is first."""
    return [file for pattern in _MODEL_PATTERNS for file in sorted(directory.glob(pattern))]


def _replace_files(staging: Path, directory: Path) -> None:
    """After an interruption, the card identifies the directory, and it has no config to load."""
    for file in _find_model_files(directory):
        file.unlink()
    order = {staging / model_card.FILE: -1, staging / "config.json": 1}
    staged_files = (path for path in staging.rglob("*") if path.is_file())
    for file in sorted(staged_files, key=lambda path: order.get(path, 0)):
        target = directory / file.relative_to(staging)
        target.parent.mkdir(exist_ok=True)
        file.replace(target)
