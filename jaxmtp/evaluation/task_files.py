"""Reads a task's dataset from local files instead of the hub."""

import collections
import posixpath
import re
from collections.abc import Mapping
from typing import Any

from jaxmtp.data import reading, records
from jaxmtp.data.sources import SourceFile, find_files
from jaxmtp.errors import require
from jaxmtp.evaluation import code_tasks

_SPLITS = {"train": "train", "training": "train", "test": "test"}
_SPLITS |= dict.fromkeys(("validation", "valid", "val", "dev"), "validation")


def get_config_overrides(config: Mapping[str, Any], path: str) -> dict[str, Any]:
    """Overrides for a task's config, so that it reads the file or directory `path`."""
    import datasets

    name = config["task"]
    splits = {}
    for split, split_files in _group_files_by_split(config, path).items():
        splits[split] = [row for file in split_files for row in _read_rows(file)]
    require(splits["test"], f"{path} contains no rows to score.")
    for rows in splits.values():
        fields = set().union(*rows)
        for row_number, row in enumerate(rows, 1):
            missing = ", ".join(sorted(fields - row.keys()))
            require(not missing, f"{path}: row {row_number} is missing the fields {missing}.")

    examples_split = "train" if "train" in splits else None
    if config.get("fewshot_split") == code_tasks.MBPP_EXAMPLE_SPLIT:
        examples_split = "test"  # MBPP is published as one file, split by task id.
    builtin_examples = (config.get("fewshot_config") or {}).get("samples")
    require(
        examples_split or builtin_examples or not config.get("num_fewshot"),
        f"{name} takes few-shot examples from its training set. Set --task_data to a directory "
        "that also contains train.jsonl, or set --fewshot=0.",
    )
    return {
        "custom_dataset": lambda **_: datasets.DatasetDict(
            {split: datasets.Dataset.from_list(rows) for split, rows in splits.items()}
        ),
        "test_split": "test",
        "validation_split": None,
        "training_split": None,
        "fewshot_split": None if builtin_examples else examples_split,
    }


def _group_files_by_split(config: Mapping[str, Any], path: str) -> dict[str, list[SourceFile]]:
    """The files to score under "test", and any with few-shot examples under "train"."""
    name = config["task"]
    output_type = config.get("output_type")
    source_files = find_files(path, "--task_data")
    record_files = list(filter(records.has_records, source_files))
    require(
        record_files or output_type == "loglikelihood_rolling",
        f"{name} needs JSON Lines or Parquet, and {path} is neither.",
    )
    has_typed_fields = output_type == "multiple_choice" or name in code_tasks.TASK_NAMES
    require(
        not (has_typed_fields and any(file.format in (".csv", ".tsv") for file in record_files)),
        f"{name}'s rows contain numbers or lists, which CSV reads as strings. Use JSON Lines.",
    )
    if len(split_files := record_files or source_files) == 1:
        return {"test": split_files}
    common_path = posixpath.commonpath([file.path for file in split_files])
    groups = collections.defaultdict(list)
    for file in split_files:
        groups[_infer_split(posixpath.relpath(file.path, common_path))].append(file)
    fewshot_files = {"train": groups.pop("train")} if "train" in groups else {}
    task_split = _infer_split(config.get("test_split") or config.get("validation_split") or "test")
    scored_split = next(iter(groups)) if len(groups) == 1 else task_split
    require(
        scored_split in groups,
        f"{name} scores its {task_split} split, but no file name in {path} matches it.",
    )
    return {"test": groups[scored_split], **fewshot_files}


def _infer_split(name: str) -> str:
    return next((_SPLITS[w] for w in re.findall("[a-z]+", name.lower()) if w in _SPLITS), "")


def _read_rows(file: SourceFile) -> list[dict[str, Any]]:
    if records.has_records(file):
        return [dict(record.fields) for record in records.read_records(file, ())]
    text = "".join(chunk.text for chunk in reading.read_text_chunks(file))
    return [{"page": text, "text": text}] if text.strip() else []
