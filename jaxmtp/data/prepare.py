"""Streams a corpus into a token store, and resumes where an earlier attempt stopped."""

import contextvars
import dataclasses
import itertools
import logging
import os
import shutil
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import numpy as np
from etils import epath

from jaxmtp.config.option_names import get_option_name
from jaxmtp.data import examples, format1, store
from jaxmtp.data.examples import Example, Tokens
from jaxmtp.data.recipe import Recipe, create_splitter
from jaxmtp.data.splits import Splitter
from jaxmtp.data.store import SPLITS, Split, StoreWriter, TokenStore
from jaxmtp.errors import require
from jaxmtp.platforms import cpu
from jaxmtp.utils import files, progress
from jaxmtp.utils.versioned import read_versioned

logger = logging.getLogger(__name__)

_RESUME_FILE = "unfinished.json"
# A chunk for each core. The tokenizer needs about 30 bytes per character of a batch.
_BATCH_CHARACTERS = examples.CHUNK_CHARACTERS * min(os.cpu_count() or 1, 32)
_BATCH_EXAMPLES = 2**13
_RESUME_INTERVAL_TOKENS = 2**22
# A few long or repeated documents can take far more than `holdout` of the text.
_MAX_HOLDOUT_EXCESS = 0.25


@dataclasses.dataclass
class _ResumeState:
    """The saved state never counts tokens that have not been flushed to the store."""

    recipe: str
    tokens: dict[Split, int]
    file: int = 0
    examples: int = 0  # The number read from `file`.
    documents: int = 0
    empty_documents: int = 0
    # Character counts of the training files: in total, and of the held-out documents.
    characters: int = 0
    held_out_characters: int = 0
    duplicate_documents: int = 0
    omissions: dict[str, int] = dataclasses.field(default_factory=dict)
    file_tokens: dict[Split, list[int]] = dataclasses.field(default_factory=dict)
    splits_by_content: bool = True
    version: int = store.FORMAT_VERSION


@dataclasses.dataclass
class _Batch:
    split: Split  # The split of its source files.
    examples: list[Example] = dataclasses.field(default_factory=list)
    is_held_out: list[bool] = dataclasses.field(default_factory=list)
    file_indices: list[int] = dataclasses.field(default_factory=list)
    empty_documents: int = 0
    duplicate_documents: int = 0
    characters: int = 0
    held_out_characters: int = 0
    file_index: int = 0  # With `read_count`, the reader's position after this batch.
    read_count: int = 0


def prepare_store(recipe: Recipe, directory: epath.Path) -> TokenStore:
    """Returns the recipe's store in `directory`. Anything else there is never overwritten."""
    with files.lock_directory(directory):
        if not TokenStore.exists(directory):
            state = _load_resume_state(directory, recipe)
            recipe = _match_recipe(recipe, state.recipe, state.version, directory)
            recipe.tokenizer.save(directory)
            _write_store(recipe, directory, state)
        if is_unfinished(directory):
            (directory / _RESUME_FILE).unlink()
    prepared = TokenStore.open(directory)
    _match_recipe(recipe, prepared.manifest.recipe, prepared.manifest.version, directory)
    return prepared


def is_unfinished(directory: epath.Path) -> bool:
    return (directory / _RESUME_FILE).exists()


def can_resume(directory: epath.Path) -> bool:
    """Whether `directory` has an unfinished store. Raises `UserError` if its state is corrupt."""
    return is_unfinished(directory) and bool(_read_resume_state(directory))


def _read_resume_state(directory: epath.Path) -> _ResumeState:
    return read_versioned(directory / _RESUME_FILE, _ResumeState, store.FORMAT_VERSION)


def summarize_stores(manifests: Sequence[store.Manifest]) -> str:
    counts = {
        "documents": sum(m.documents for m in manifests),
        "tokens": sum(sum(m.tokens.values()) for m in manifests),
        "of them held out": sum(m.tokens["validation"] for m in manifests),
        "in prompts": sum(m.prompt_tokens for m in manifests),
        "documents skipped because they have no targets": sum(m.empty_documents for m in manifests),
        "excluded from training as duplicates of validation documents": sum(
            m.duplicate_documents for m in manifests
        ),
    }
    for kind in sorted({kind for m in manifests for kind in m.omissions}):
        count = sum(m.omissions.get(kind, 0) for m in manifests)
        counts[f"conversations from which the chat template omits {kind}"] = count
    parts = [f"{count:,} {label}" for label, count in counts.items() if count]
    return ", ".join(parts + ["stopped at max_tokens"] * any(m.cut_short for m in manifests))


def _match_recipe(recipe: Recipe, digest: str, version: int, directory: epath.Path) -> Recipe:
    """Returns `recipe` with the stored `version`. Raises if its digest differs from `digest`."""
    versioned = dataclasses.replace(recipe, version=version)
    require(
        versioned.digest == digest,
        f"{directory} holds tokens from other files or settings. Delete it, or choose another.",
    )
    if version < recipe.version:
        logger.warning(
            f"{directory} was started in format {version}, and keeps that format's loss masks and "
            "held-out documents. Prepare into a new directory to get the corrected ones."
        )
    return versioned


def _load_resume_state(directory: epath.Path, recipe: Recipe) -> _ResumeState:
    if is_unfinished(directory):
        state = _read_resume_state(directory)
        if any(state.tokens.values()):
            logger.info(f"Resuming after {sum(state.tokens.values()):,} tokens in {directory}.")
            return state
    else:
        require(
            not files.list_directory(directory),
            f"{directory} is not empty, and is not a token store.",
        )
    return _restart_store(directory, recipe)


def _restart_store(
    directory: epath.Path, recipe: Recipe, splits_by_content: bool = True
) -> _ResumeState:
    state = _ResumeState(recipe.digest, dict.fromkeys(SPLITS, 0), version=recipe.version)
    state.splits_by_content = splits_by_content
    state.file_tokens = {split: [0] * len(recipe.shard_files) for split in SPLITS}
    files.write_json(directory / _RESUME_FILE, dataclasses.asdict(state))
    for split in SPLITS:
        (directory / split).rmtree(missing_ok=True)
    return state


def _write_store(recipe: Recipe, directory: epath.Path, state: _ResumeState) -> None:
    writer = StoreWriter(directory, recipe.tokenizer, state.tokens)
    _check_disk_space(directory, recipe, writer)
    is_truncated = _append_corpus(recipe, directory, writer, state)
    if recipe.version > 1 and state.splits_by_content and _is_split_skewed(recipe, state):
        if recipe.data.validation:
            logger.warning(
                f"Most training documents are in {get_option_name('data.validation')} too. They "
                "are trained on, so the validation loss does not measure generalization."
            )
        _write_store(recipe, directory, _restart_store(directory, recipe, splits_by_content=False))
        return
    require(
        writer.counts["train"],
        f"{get_option_name('data.train')} has no text to train on, only "
        f"{state.empty_documents:,} documents that are empty or have no reply.",
    )
    writer.finish(
        documents=state.documents,
        empty_documents=state.empty_documents,
        duplicate_documents=state.duplicate_documents,
        omissions=state.omissions,
        file_tokens=state.file_tokens,
        cut_short=is_truncated,
        recipe=recipe.digest,
        outline=recipe.path_independent_digest,
        version=recipe.version,
    )


def _is_split_skewed(recipe: Recipe, state: _ResumeState) -> bool:
    max_fraction = 0.5 if recipe.data.validation else recipe.data.holdout + _MAX_HOLDOUT_EXCESS
    return state.held_out_characters > max_fraction * state.characters


def _append_corpus(
    recipe: Recipe, directory: epath.Path, writer: StoreWriter, state: _ResumeState
) -> bool:
    """Returns whether it stopped at `max_tokens`, before the end of the corpus."""
    max_tokens = recipe.max_tokens
    file_count = len(recipe.shard_files)
    is_by_content = recipe.version > 1 and state.splits_by_content
    splitter = create_splitter(recipe.files, recipe.normalizer) if is_by_content else Splitter()
    batches = _read_batches(recipe, splitter, state.file, state.examples)
    with progress.Progress("Tokenizing", max_tokens or None) as progress_bar:
        for batch, tokens in _encode_batches(batches, recipe):
            appended_count = _append_batch(writer, recipe, batch, tokens, state)
            status = f"tokens, in file {batch.file_index + 1} of {file_count}"
            progress_bar.update(writer.counts["train"], status)
            if appended_count < len(tokens):
                return True
            # One held-out document can be as long as the whole corpus.
            if splitter.holdout and 0 < 4 * max_tokens < writer.counts["validation"]:
                return True
            if sum(writer.counts.values()) >= sum(state.tokens.values()) + _RESUME_INTERVAL_TOKENS:
                writer.flush()
                state.file = batch.file_index
                state.examples = batch.read_count
                state.tokens = dict(writer.counts)
                files.write_json(directory / _RESUME_FILE, dataclasses.asdict(state))
                cpu.trim_heap()
    return False


def _append_batch(
    writer: StoreWriter, recipe: Recipe, batch: _Batch, tokens: list[Tokens], state: _ResumeState
) -> int:
    """Appends the batch's examples until `max_tokens` is reached. Returns their count."""
    lengths = np.array([len(entry.ids) for entry in tokens], int)
    starts = np.array([example.starts_document for example in batch.examples], bool)
    held_out = np.array(batch.is_held_out, bool) | (batch.split == "validation")
    if recipe.version == 1 and not recipe.data.validation:
        held_out = format1.select_held_out(state.documents + starts.cumsum(), recipe.data.holdout)
    train_lengths = lengths * ~held_out
    remaining = recipe.max_tokens - writer.counts["train"] if recipe.max_tokens else np.inf
    count = int(np.count_nonzero(train_lengths.cumsum() - train_lengths < remaining))
    lengths = lengths[:count]
    starts = starts[:count]
    held_out = held_out[:count]

    flat_ids = itertools.chain.from_iterable(entry.ids for entry in tokens)
    ids = np.fromiter(flat_ids, writer.dtype, lengths.sum())
    offsets = lengths.cumsum() - lengths
    token_flags = np.zeros(len(ids), np.uint8)
    for offset, (_, is_target, omissions) in zip(offsets.tolist(), tokens, strict=False):
        if is_target is not None:
            token_flags[offset : offset + len(is_target)] = store.IS_PROMPT * ~is_target
        for kind in omissions:
            state.omissions[kind] = state.omissions.get(kind, 0) + 1
    token_flags[offsets[starts]] |= store.STARTS_DOCUMENT
    is_held_out = held_out.repeat(lengths)
    writer.append("validation", ids[is_held_out], token_flags[is_held_out])
    writer.append("train", ids[~is_held_out], token_flags[~is_held_out])
    if state.file_tokens:  # A store that was started in format 1 has none.
        for index, length, is_validation in zip(
            batch.file_indices, lengths.tolist(), held_out.tolist(), strict=False
        ):
            state.file_tokens["validation" if is_validation else "train"][index] += length
    state.documents += int(starts.sum())
    if batch.split == "train":
        state.characters += batch.characters
        state.held_out_characters += batch.held_out_characters
    state.empty_documents += batch.empty_documents
    state.duplicate_documents += batch.duplicate_documents
    return count


def _read_batches(
    recipe: Recipe, splitter: Splitter, first_file: int, skip_count: int
) -> Iterator[_Batch]:
    indexed_files = list(enumerate(recipe.shard_files))[first_file:]
    for split, group in itertools.groupby(indexed_files, key=lambda entry: entry[1][0]):
        batch = _Batch(split)
        for index, (_, file) in group:
            assign_splits = (splitter if split == "train" else Splitter()).assign_splits
            entries = enumerate(assign_splits(recipe.read_examples(file)), 1)
            first = skip_count if index == first_file else 0
            batch.file_index = index
            batch.read_count = first
            for batch.read_count, (example, is_held_out) in itertools.islice(entries, first, None):
                if example.is_empty:
                    batch.empty_documents += 1
                    continue
                batch.characters += (size := example.character_count)
                batch.held_out_characters += size * is_held_out
                if is_held_out and recipe.data.validation:
                    batch.duplicate_documents += example.starts_document
                else:
                    batch.examples.append(example)
                    batch.is_held_out.append(is_held_out)
                    batch.file_indices.append(index)
                if batch.characters >= _BATCH_CHARACTERS or len(batch.examples) == _BATCH_EXAMPLES:
                    yield batch
                    batch = _Batch(split, file_index=index, read_count=batch.read_count)
        yield batch


def _encode_batches(
    batches: Iterator[_Batch], recipe: Recipe
) -> Iterator[tuple[_Batch, list[Tokens]]]:
    """The tokenizer works on one batch while the next is read and the previous one is stored."""
    with ThreadPoolExecutor(2) as pool:
        jobs = (
            (b, pool.submit(contextvars.copy_context().run, recipe.encode_examples, b.examples))
            for b in batches
        )
        for (batch, job), _ in itertools.pairwise(itertools.chain(jobs, [None])):  # type: ignore[misc]
            yield batch, job.result()


def _check_disk_space(directory: epath.Path, recipe: Recipe, writer: StoreWriter) -> None:
    """Skipped without `max_tokens`, because the token count is then unknown."""
    if files.is_in_bucket(directory) or not recipe.max_tokens:
        return
    token_count = min(recipe.max_tokens, sum(file.size for _, file in recipe.files))
    required_bytes = (token_count - writer.counts["train"]) * writer.dtype.itemsize
    free_bytes = shutil.disk_usage(directory).free
    require(
        required_bytes <= free_bytes,
        f"The tokens need {required_bytes / 1e9:.0f} GB, and {directory.parent} has "
        f"{free_bytes / 1e9:.0f} GB free. Point {get_option_name('data.cache')} at a larger disk.",
    )
