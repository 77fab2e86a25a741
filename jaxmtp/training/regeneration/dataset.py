"""`jaxmtp regenerate`: one pass over the input, into a directory that the user names."""

import dataclasses
import hashlib
import itertools
import math
import os
from collections.abc import Callable, Iterator
from typing import Any

import jax
from etils import epath

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import sources
from jaxmtp.data.conversations import Conversation
from jaxmtp.data.examples import TokenSequence
from jaxmtp.data.sources import SourceFile
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import UserError, require
from jaxmtp.language_model import Model
from jaxmtp.loading import StoredModel
from jaxmtp.parallel import distributed
from jaxmtp.training.regeneration import jobs
from jaxmtp.training.regeneration.identity import compute_model_digest
from jaxmtp.training.regeneration.jobs import Job
from jaxmtp.training.regeneration.output import OutputDirectory
from jaxmtp.training.regeneration.regenerator import Regenerator
from jaxmtp.training.regeneration.results import sum_counts
from jaxmtp.training.regeneration.settings import Settings
from jaxmtp.training.regeneration.transcripts import create_transcript
from jaxmtp.utils import files, progress
from jaxmtp.utils.integers import round_up_to_power_of_two

_FIELD_SETTINGS = ("text_field", "prompt_field", "completion_field", "prompt_template")


@dataclasses.dataclass(frozen=True)
class Summary:
    counts: dict[str, int]  # Summed over the shard's files, including those of earlier attempts.
    input_records: int  # The record count of all shards.
    files: int  # The shard's file count.
    missing_files: int  # The number of files that other shards have not written.


@dataclasses.dataclass(frozen=True)
class DatasetSpec:
    """Everything that determines the output."""

    source: StoredModel
    dtype: str
    data: DataConfig
    settings: Settings
    records_per_file: int
    limit: int | None = None

    @property
    def tokenizer(self) -> Tokenizer:
        if self.source.tokenizer is None:
            raise UserError(f"--model={self.source.name} has no tokenizer.json.")
        return self.source.tokenizer

    def read_jobs(self, input_files: list[SourceFile]) -> Iterator[Job]:
        normalizer = jobs.create_normalizer(self.data, self.tokenizer)
        all_jobs = jobs.read_jobs(input_files, normalizer, self.settings, splits_lines=True)
        return itertools.islice(all_jobs, self.limit)


def regenerate_dataset(
    spec: DatasetSpec,
    directory: epath.Path,
    load_model: Callable[[], Model],
    batch_size: int,
    shard: tuple[int, int] = (0, 1),
) -> Summary:
    """Writes the missing files of `shard`, which the hosts of a JAX cluster divide further."""
    output = OutputDirectory(directory)
    output.check_usable()
    input_files = _find_input_files(spec.data, directory)
    record_count, input_digest = _scan_input(spec, input_files, checks_jobs=not output.is_started)
    output.bind_settings(_describe_spec(spec, record_count, input_digest))

    file_indices = range(math.ceil(record_count / spec.records_per_file))
    shard_indices = file_indices[shard[0] :: shard[1]]
    host_indices = shard_indices[jax.process_index() :: jax.process_count()]
    host_record_count = sum(
        min(spec.records_per_file, record_count - index * spec.records_per_file)
        for index in host_indices
    )
    regenerator = Regenerator(
        output,
        spec.tokenizer,
        load_model,
        min(batch_size, round_up_to_power_of_two(max(host_record_count, 1))),
        spec.settings.max_length,
        spec.records_per_file,
    )
    job_files = enumerate(itertools.batched(spec.read_jobs(input_files), spec.records_per_file))
    steps = regenerator.run(entry for entry in job_files if entry[0] in host_indices)
    with progress.Progress("Regenerating", host_record_count) as progress_bar:
        distributed.run_on_all_hosts(_report_progress(steps, regenerator, progress_bar))

    file_counts = list(map(output.read_counts, file_indices))
    shard_counts = [counts for index in shard_indices if (counts := file_counts[index])]
    missing_count = file_counts.count(None)
    return Summary(sum_counts(shard_counts), record_count, len(shard_counts), missing_count)


def _find_input_files(data: DataConfig, directory: epath.Path) -> list[SourceFile]:
    """Excludes the output, which may be inside an input directory."""
    parent = str(directory).partition("://")[2] or os.path.realpath(directory)
    matched_files = sources.find_files(data.train, "--input")
    input_files = [file for file in matched_files if not file.location.startswith(f"{parent}/")]
    require(input_files, f"Every file of --input is inside --out={directory}. Choose another.")
    return input_files


def _scan_input(
    spec: DatasetSpec, input_files: list[SourceFile], checks_jobs: bool
) -> tuple[int, str]:
    """Validates every record. Returns their count, and a digest that depends on no path."""
    digest = hashlib.sha256()
    record_count = 0
    is_any_usable = False
    first_notes: list[str] = []
    with progress.Progress("Checking", spec.limit) as progress_bar:
        for record_count, job in enumerate(spec.read_jobs(input_files), 1):
            digest.update(repr((job.fields, _get_content(job))).encode())
            if checks_jobs:
                jobs.check_job(job, spec.tokenizer, spec.source.config.vocab_size)
            if checks_jobs and not is_any_usable:
                transcript = create_transcript(job, spec.tokenizer)
                is_any_usable = bool(transcript.prompt)
                first_notes = first_notes or transcript.get_result().notes
            progress_bar.update(record_count, "records")
    require(record_count, "--input has no records.")
    require(
        is_any_usable or not checks_jobs,
        f"None of the {record_count:,} records of --input can be regenerated with "
        f"--max_length={spec.settings.max_length}. {''.join(first_notes)}",
    )
    return record_count, digest.hexdigest()[:32]


def _get_content(job: Job) -> object:
    example = job.example
    if isinstance(example, Conversation):
        return example.messages, example.tools, example.variables, sorted(example.masked_indices)
    if isinstance(example, TokenSequence):
        return example.ids.tolist(), example.prompt_length
    return example.get_texts()


def _describe_spec(spec: DatasetSpec, record_count: int, input_digest: str) -> dict[str, Any]:
    """The values to compare on a resume, by flag."""
    settings = dataclasses.asdict(spec.settings)
    tokenizer = spec.tokenizer
    values = {
        "model": f"digest {compute_model_digest(spec.source)}",
        "dtype": spec.dtype,
        "input": f"{record_count:,} records with digest {input_digest}",
        "limit": spec.limit,
        **{name: getattr(spec.data, name) for name in _FIELD_SETTINGS},
        "chat_template": f"digest {files.compute_digest(sorted(tokenizer.chat_templates.items()))}",
        "chat_template_kwargs": tokenizer.chat_variables,
        **settings.pop("sampling"),
        **settings,
        "records_per_file": spec.records_per_file,
    }
    return {f"--{name}": value for name, value in values.items()}


def _report_progress(
    steps: Iterator[None], regenerator: Regenerator, progress_bar: progress.Progress
) -> Iterator[None]:
    counts = regenerator.counts
    for _ in steps:
        completed = counts["records"] + counts["too_long_records"] + counts["empty_records"]
        progress_bar.update(completed, f"records, {counts['tokens']:,} tokens")
        yield
