"""Restricts drafts to the most frequent tokens, which makes the drafter's readout smaller."""

import dataclasses
from collections.abc import Sequence

import numpy as np
from jaxtyping import Array, Float, Int

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.decoding.programs import ProgramRunner
from jaxmtp.drafters.api import DraftVocabulary
from jaxmtp.model.inference import InferenceParams


def create_draft_vocabulary(
    weights: InferenceParams, token_counts: Sequence[int], draft: DraftConfig
) -> DraftVocabulary:
    if not 0 < draft.vocabulary < weights.token_count:
        return DraftVocabulary(dataclasses.replace(draft, vocabulary=0))
    counts = np.zeros(weights.token_count, np.int64)
    counts[: len(token_counts)] = token_counts[: weights.token_count]
    # Ties go to the lower id, since tokenizers give frequent tokens low ids.
    tokens = np.sort(np.argsort(-counts, kind="stable")[: draft.vocabulary]).astype(np.int32)
    arrays = ProgramRunner(weights.mesh).run(_gather_rows, weights.readout, tokens)
    return DraftVocabulary(draft, *arrays)


def _gather_rows(
    readout: Float[Array, "V D"], tokens: Int[Array, " U"]
) -> tuple[Int[Array, " U"], Float[Array, "U D"]]:
    return tokens, readout[tokens]
