"""Trains a BPE tokenizer on the training split of a corpus."""

import itertools
from collections.abc import Iterator, Sequence

from etils import epath

from jaxmtp.config.schema import DataConfig
from jaxmtp.data import cache, reading
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.recipe import CorpusFiles, create_splitter
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.utils import files

_SAMPLE_CHARACTERS = 2**27


def train_tokenizer(corpora: Sequence[CorpusFiles], data: DataConfig, vocab_size: int) -> Tokenizer:
    """Takes an equal sample of each of `corpora`. The result is cached."""
    identities = [[(split, file.identity) for split, file in corpus] for corpus in corpora]
    fields = data.text_field, data.prompt_field, data.completion_field, data.prompt_template
    name = f"bpe-{files.compute_digest(identities, vocab_size, fields, float(data.holdout))}"

    def read_tokenizer(directory: epath.Path) -> Tokenizer | None:
        return Tokenizer.load(directory) if (directory / "tokenizer.json").exists() else None

    def build_tokenizer(directory: epath.Path) -> Tokenizer:
        max_characters = _SAMPLE_CHARACTERS // len(corpora)
        samples = (_sample_texts(corpus, Normalizer(data), max_characters) for corpus in corpora)
        Tokenizer.train(itertools.chain.from_iterable(samples), vocab_size).save(directory)
        return Tokenizer.load(directory)

    return cache.get_or_build_entry(data, name, read_tokenizer, build_tokenizer)


def _sample_texts(
    corpus: CorpusFiles, normalizer: Normalizer, max_characters: int
) -> Iterator[str]:
    splitter = create_splitter(corpus, normalizer)
    train_files = (file for split, file in corpus if split == "train")
    examples = (example for f in train_files for example in reading.read_examples(f, normalizer))
    texts: dict[bool, list[str]] = {False: [], True: []}
    character_counts = {False: 0, True: 0}
    for example, is_held_out in splitter.assign_splits(examples):
        texts[is_held_out] += example.get_texts()
        character_counts[is_held_out] += example.character_count
        if sum(character_counts.values()) >= max_characters:
            yield from texts[False] or texts[True]
            return
    if character_counts[False] and (character_counts[True] or not splitter.holdout):
        yield from texts[False]
        return
    # The hash split held out no document, so the corpus's tail and its duplicates are held out.
    unique_texts = list(dict.fromkeys(reversed(texts[False] or texts[True])))[::-1]
    remaining_characters = round((1 - splitter.holdout) * sum(map(len, unique_texts)))
    for text in unique_texts:
        yield text[:remaining_characters]
        remaining_characters = max(0, remaining_characters - len(text))
