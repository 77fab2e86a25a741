"""Finds the tokens that end the replies in a token store, at which a trained model must stop."""

import functools

import numpy as np
from jaxtyping import Int

from jaxmtp.data.tokenizer import Tokenizer

# gpt-oss's <|end|> closes a past reply, but also the reasoning inside the current one.
_MAX_INTERIOR_FRACTION = 0.01


class StopTokenCounter:
    """Counts how often each added token ends a run of targets, and how often it is inside one."""

    def __init__(self, tokenizer: Tokenizer):
        self._is_added = np.zeros(tokenizer.vocab_size, bool)
        self._is_added[tokenizer.added_token_ids] = True
        self._is_whitespace = functools.cache(lambda token: tokenizer.decode([token]).isspace())
        self._counts = np.zeros((tokenizer.vocab_size, 2), np.int64)

    def update(self, ids: Int[np.ndarray, " n"], token_flags: Int[np.ndarray, " n"]) -> None:
        if not (token_flags > 1).any():  # Without prompts there are no replies.
            return
        is_boundary = np.append(token_flags != 0, [True, True])
        positions = np.flatnonzero(self._is_added[ids] & (token_flags == 0))
        is_last = is_boundary[positions + 1]
        # A template's generation tags may enclose the line break after the end of a turn.
        candidates = ~is_last & is_boundary[positions + 2]
        is_last[candidates] = list(
            map(self._is_whitespace, ids[positions[candidates] + 1].tolist())
        )
        np.add.at(self._counts, (ids[positions], is_last.astype(int)), 1)

    def get_stop_tokens(self) -> tuple[int, ...]:
        interior_counts, final_counts = self._counts.T
        is_stop = (final_counts > 0) & (interior_counts <= _MAX_INTERIOR_FRACTION * final_counts)
        return tuple(t for t in np.flatnonzero(is_stop).tolist() if not self._is_whitespace(t))
