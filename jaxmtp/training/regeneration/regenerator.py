"""Keeps a scheduler's slots full with the jobs of several output files, and writes each file."""

import collections
import dataclasses
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence

from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.decoding.scheduler import Request, Scheduler
from jaxmtp.language_model import Model
from jaxmtp.training.regeneration.jobs import Job
from jaxmtp.training.regeneration.output import OutputDirectory
from jaxmtp.training.regeneration.results import Result, merge_results
from jaxmtp.training.regeneration.transcripts import Transcript, create_transcript

_PENDING_PER_SLOT = 2
# Odd and far from small integers, so that no turn of one seed has the stream of a nearby seed.
_TURN_SEED_STRIDE = 0x9E3779B9


@dataclasses.dataclass
class _OpenFile:
    index: int
    job_count: int
    results: dict[int, Result]  # By job index.
    unsaved_count: int = 0


@dataclasses.dataclass
class Regenerator:
    """Job n belongs to file n // `jobs_per_file`, and samples from the random stream of n.

    A file's text therefore depends on no other file, and on no slot count.
    """

    output: OutputDirectory
    tokenizer: Tokenizer
    load_model: Callable[[], Model]  # Called only if there is a reply to generate.
    batch_size: int
    max_length: int
    jobs_per_file: int

    def __post_init__(self) -> None:
        # Summed over finished jobs, including those of earlier attempts.
        self.counts = collections.Counter[str]()
        self.written_file_count = 0
        self._open_files: dict[int, _OpenFile] = {}
        self._unstarted_jobs = collections.deque[tuple[int, Job]]()
        self._transcripts: dict[int, Transcript] = {}  # By the index of their pending request.
        self._stop_tokens: tuple[int, ...] = ()

    def run(
        self,
        job_files: Iterable[tuple[int, Sequence[Job]]],
        is_draining: Callable[[], bool] = lambda: False,
    ) -> Iterator[None]:
        """Yields after each bounded unit of work.

        Args:
          job_files: Each file's index and jobs. They are read as slots become free.
          is_draining: While it is true, a file is opened only after all the others are written.
        """
        remaining_files = iter(job_files)
        while True:
            is_full = self._transcripts and (
                self._scheduler.pending_count >= _PENDING_PER_SLOT * self._scheduler.slot_count
            )
            can_open = not (is_full or (self._transcripts and is_draining()))
            if self._unstarted_jobs and not is_full:
                job_index, job = self._unstarted_jobs.popleft()
                self._advance_job(job_index, create_transcript(job, self.tokenizer))
            elif can_open and (job_file := next(remaining_files, None)):
                self._open_file(*job_file)
            elif self._transcripts:
                self._step_scheduler()
            else:
                return
            yield

    @functools.cached_property
    def _scheduler(self) -> Scheduler:
        model = self.load_model()
        self._stop_tokens = model.stop_tokens
        return Scheduler.create(
            model,
            max_length=self.max_length,
            batch_size=self.batch_size,
            stop_tokens=model.stop_tokens,
        )

    def _open_file(self, file_index: int, jobs: Sequence[Job]) -> None:
        if (counts := self.output.read_counts(file_index)) is not None:
            self.counts.update(counts)
            return
        results = self.output.read_partial_results(file_index)
        for result in results.values():
            self.counts.update(result.counts)
        self._open_files[file_index] = _OpenFile(file_index, len(jobs), results)
        indexed_jobs = enumerate(jobs, file_index * self.jobs_per_file)
        self._unstarted_jobs.extend(entry for entry in indexed_jobs if entry[0] not in results)

    def _step_scheduler(self) -> None:
        for completion in self._scheduler.step():
            if completion.is_finished:
                transcript = self._transcripts.pop(completion.request.index)
                transcript.add_reply(completion.tokens, self._stop_tokens)
                self._advance_job(completion.request.index, transcript)

    def _advance_job(self, job_index: int, transcript: Transcript) -> None:
        if not transcript.prompt:
            self._store_result(job_index, transcript.get_result())
            return
        settings = transcript.job.settings
        request = Request(
            transcript.prompt,
            min(settings.max_tokens, self.max_length - len(transcript.prompt)),
            index=job_index,
            seed=(settings.seed + transcript.reply_count * _TURN_SEED_STRIDE) % 2**32,
            sampling=settings.sampling,
        )
        self._scheduler.submit(request)
        self._transcripts[job_index] = transcript

    def _store_result(self, job_index: int, result: Result) -> None:
        self.counts.update(result.counts)
        file = self._open_files[job_index // self.jobs_per_file]
        file.results[job_index] = result
        file.unsaved_count += 1
        if len(file.results) == file.job_count:
            results = [file.results[index] for index in sorted(file.results)]
            self.output.write_file(file.index, merge_results(results))
            self.written_file_count += 1
            del self._open_files[file.index]
        # Long chats keep several files open, and SIGKILL must lose at most one file's jobs.
        open_files = self._open_files.values()
        if sum(file.unsaved_count for file in open_files) >= self.jobs_per_file:
            largest = max(open_files, key=lambda file: file.unsaved_count)
            self.output.write_partial_results(largest.index, largest.results)
            largest.unsaved_count = 0
