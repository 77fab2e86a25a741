"""`data.own_tokens`: regenerates each source of a run until it has enough tokens."""

import contextlib
import dataclasses
import functools
import gc
import itertools
import logging
import time
from collections.abc import Iterator

import jax
from etils import epath

from jaxmtp.config.schema import Config, DataConfig
from jaxmtp.data import cache, corpus
from jaxmtp.data.recipe import Recipe, create_splitter, find_corpus
from jaxmtp.data.splits import Splitter
from jaxmtp.decoding.placement import load_for_decoding
from jaxmtp.errors import require
from jaxmtp.loading import StoredModel
from jaxmtp.parallel import distributed
from jaxmtp.planning.regeneration_shape import get_regeneration_shape
from jaxmtp.platforms import hardware
from jaxmtp.training.preemption import raise_if_stop_requested
from jaxmtp.training.regeneration import jobs
from jaxmtp.training.regeneration.jobs import Job
from jaxmtp.training.regeneration.output import OutputDirectory
from jaxmtp.training.regeneration.regenerator import Regenerator
from jaxmtp.training.regeneration.results import sum_counts
from jaxmtp.training.regeneration.settings import Settings
from jaxmtp.training.regeneration.transcripts import create_transcript
from jaxmtp.utils import files, progress

logger = logging.getLogger(__name__)

DIRECTORY = "own_text"  # In a workdir.
_RECORDS_PER_SLOT = 2  # Records per output file, for each slot.
_POLL_INTERVAL_SECONDS = 5  # Between checks for other hosts' output files.


def regenerate_sources(
    config: Config, source: StoredModel, shared_cache: epath.Path | None
) -> tuple[str, ...]:
    """Returns a directory of token records for each entry of `data.train`.

    Args:
      config: The run's config, with the shape of its base model.
      source: The base model, with the run's tokenizer.
      shared_cache: On several hosts, a directory that all of them can read and write.
    """
    assert source.tokenizer
    data = config.data
    weights = data.weights or (1.0,) * len(data.train)
    parts = corpus.split_by_source(
        dataclasses.replace(data, weights=weights, max_tokens=data.own_tokens)
    )
    require(
        not any(map(corpus.open_token_stores, data.train)),
        "data.own_tokens needs text, not a token store.",
    )
    recipes = [Recipe(find_corpus(part), part, source.tokenizer) for part in parts]
    batch_size, max_length = get_regeneration_shape(config)
    settings = Settings(max_length, max_length, format="tokens")
    records_per_file = _RECORDS_PER_SLOT * batch_size
    dtype = hardware.resolve_compute_dtype(config.model.dtype)
    load_model = functools.cache(lambda: load_for_decoding(source, dtype))
    cache_directory = shared_cache or cache.get_writable_directory(data)
    directories = []
    for recipe in recipes:
        key = files.compute_digest(recipe.digest, source.get_identity(), settings, records_per_file)
        output = OutputDirectory(cache_directory / f"own-{distributed.broadcast_digest(key)}")
        regenerator = Regenerator(
            output, source.tokenizer, load_model, batch_size, max_length, records_per_file
        )
        # Runs of a sweep share the cache. The hosts of one run write different files.
        with contextlib.nullcontext() if shared_cache else files.lock_directory(output.path):
            _regenerate_source(regenerator, _JobCycle(recipe, settings), recipe.data.max_tokens)
        directories.append(str(output.path))
        del regenerator
        gc.collect()  # Frees the KV cache before the next one is sized from the free memory.
    load_model.cache_clear()
    gc.collect()
    return tuple(directories)


def copy_to_workdir(data: DataConfig, workdir: epath.Path) -> None:
    """Sampling is not reproducible across machines, so a run stores a copy of its data."""
    (workdir / DIRECTORY).rmtree(missing_ok=True)
    for source, destination in zip(data.train, get_workdir_sources(data, workdir), strict=True):
        for file in epath.Path(source).glob("[0-9]*.jsonl"):
            files.write_atomically(epath.Path(destination, file.name), file.read_text())


def get_workdir_sources(data: DataConfig, workdir: epath.Path) -> tuple[str, ...]:
    return tuple(str(workdir / DIRECTORY / str(entry)) for entry in range(len(data.train)))


class _JobCycle:
    """Repeats the corpus, since each reply is a new sample."""

    def __init__(self, recipe: Recipe, settings: Settings):
        self._recipe = recipe
        self._settings = settings
        self._prompt_hashes: set[int] = set()
        self._too_long_count = 0  # In the first pass.
        self.summaries: list[tuple[int, int]] = []  # (prompts, too-long prompts) after each file.

    def iterate_files(self, records_per_file: int) -> Iterator[tuple[int, tuple[Job, ...]]]:
        for entry in enumerate(itertools.batched(self._iterate_jobs(), records_per_file)):
            self.summaries.append((len(self._prompt_hashes), self._too_long_count))
            yield entry

    def _iterate_jobs(self) -> Iterator[Job]:
        recipe = self._recipe
        max_prompt_length = self._settings.max_length // 2
        normalizer = jobs.create_normalizer(recipe.data, recipe.tokenizer)
        # `holdout` splits the replies later, by their prompts.
        splitter = (
            create_splitter(recipe.files, normalizer) if recipe.data.validation else Splitter()
        )
        train_files = [file for split, file in recipe.files if split == "train"]
        for epoch in itertools.count():
            for job in jobs.read_jobs(train_files, normalizer, self._settings, splits_lines=False):
                if splitter.is_held_out(job.example):
                    continue
                prompt = create_transcript(job, recipe.tokenizer).first_prompt
                self._too_long_count += epoch == 0 and len(prompt) > max_prompt_length
                if 0 < len(prompt) <= max_prompt_length:
                    self._prompt_hashes.add(hash(tuple(prompt)))
                    yield job
            require(
                self._prompt_hashes,
                f"data.train has no prompt of at most half of seq_len ({max_prompt_length} tokens)"
                + " that is not in data.validation" * bool(recipe.data.validation)
                + ".",
            )


def _regenerate_source(regenerator: Regenerator, cycle: _JobCycle, token_count: int) -> None:
    """Keeps the shortest prefix of files with `token_count` tokens, for any host count."""
    output = regenerator.output
    host_count = jax.process_count()
    job_files = cycle.iterate_files(regenerator.jobs_per_file)
    file_counts: list[dict[str, int]] = []

    def estimate_tokens() -> int:
        return regenerator.counts["tokens"] * host_count

    def is_complete() -> bool:
        total = sum(counts["tokens"] for counts in file_counts)
        while total < token_count and (counts := output.read_counts(len(file_counts))):
            file_counts.append(counts)
            total += counts["tokens"]
        return total >= token_count

    def iterate_steps(progress_bar: progress.Progress) -> Iterator[None]:
        steps = regenerator.run(
            (entry for entry in job_files if entry[0] % host_count == jax.process_index()),
            is_draining=lambda: estimate_tokens() >= token_count,
        )
        while not is_complete():
            written_count = regenerator.written_file_count
            deadline = time.monotonic() + _POLL_INTERVAL_SECONDS
            while regenerator.written_file_count == written_count and time.monotonic() < deadline:
                next(steps)
                progress_bar.update(min(estimate_tokens(), token_count), "tokens")
                yield

    with progress.Progress("Regenerating", token_count) as progress_bar:
        distributed.run_on_all_hosts(iterate_steps(progress_bar), raise_if_stop_requested)
    if distributed.is_primary_process():
        output.delete_files_from(len(file_counts))
    while len(cycle.summaries) < len(file_counts):  # Earlier attempts or other hosts wrote them.
        next(job_files)
    _log_counts(sum_counts(file_counts), *cycle.summaries[len(file_counts) - 1])


def _log_counts(counts: dict[str, int], prompt_count: int, too_long_count: int) -> None:
    logger.info(
        f"The model wrote {counts['tokens']:,} tokens in {counts['replies']:,} answers to "
        f"{prompt_count:,} distinct prompts. {counts['truncated_replies']:,} answers were "
        f"truncated and {counts['dropped_turns']:,} later turns dropped to fit seq_len, and "
        f"{too_long_count:,} prompts exceeded half of it."
    )
