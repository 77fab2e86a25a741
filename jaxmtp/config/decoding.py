"""Sampling and drafting parameters. Imports no JAX."""

import dataclasses
import itertools
import math
import numbers
import re

from jaxmtp.config.base import ConfigBase
from jaxmtp.config.model import MAX_DRAFT_DEPTH
from jaxmtp.errors import UserError, require

MAX_DRAFT_TOKENS = 256
_MIN_TEMPERATURE = 1e-5
_DRAFT_PATTERN = re.compile(r"(\d{1,4}(?:,\d{1,4})*)(,?)(?:@(\d{1,9}))?(?::(\d?\.?\d{1,4}))?")


@dataclasses.dataclass(frozen=True)
class SamplingParams(ConfigBase):
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0

    @property
    def is_greedy(self) -> bool:
        return self.temperature < _MIN_TEMPERATURE

    def check(self) -> None:
        self.check_minimum(0, "temperature", "top_k")
        self.check_field("top_k", self.top_k == math.floor(self.top_k), "an integer")
        self.check_field("top_p", 0 < self.top_p <= 1, "above 0 and at most 1")


@dataclasses.dataclass(frozen=True)
class DraftConfig:
    """The shape of the draft tree in each round. With no levels, decoding is autoregressive.

    Node 0 is the last token of the sequence, and the others follow in breadth-first order.
    """

    widths: tuple[int, ...] = ()  # Nodes at each level.
    vocabulary: int = 0  # Draft from this many of the most frequent tokens. 0 means all.
    # A chain ends before the first draft whose predicted acceptance probability is below this.
    min_confidence: float = 0.0

    def __post_init__(self) -> None:
        require(
            min(self.widths, default=1) >= 1 and sum(self.widths) <= MAX_DRAFT_TOKENS,
            f"A draft needs a token at each level, and at most {MAX_DRAFT_TOKENS} in all.",
        )
        require(self.depth <= MAX_DRAFT_DEPTH, f"A draft has at most {MAX_DRAFT_DEPTH} levels.")
        require(
            0 <= self.min_confidence < 1 and (self.is_chain or not self.min_confidence),
            f"A confidence cutoff needs a chain and a value from 0 to below 1, not draft={self}.",
        )

    @classmethod
    def parse(cls, draft: "DraftConfig | int | str") -> "DraftConfig":
        """A chain ("3") or a tree's widths ("4,2,1").

        A vocabulary size ("3@8192") and a confidence cutoff ("7:0.3") may follow, in that order.
        """
        if isinstance(draft, DraftConfig):
            return draft
        is_number_or_text = isinstance(draft, numbers.Integral | str)
        match = _DRAFT_PATTERN.fullmatch(str(draft))
        if not (match and is_number_or_text):
            raise UserError(
                f"draft must be auto, a count such as 3, or a tree's widths such as 4,2,1, with an "
                f"optional vocabulary size as in 3@8192 and confidence cutoff as in 7:0.3. "
                f"It cannot be {draft!r}."
            )
        counts = tuple(map(int, match[1].split(",")))
        widths = counts if len(counts) > 1 or match[2] else (1,) * counts[0]
        return cls(widths, int(match[3] or 0), float(match[4] or 0)) if widths else cls()

    def __str__(self) -> str:
        tree = ",".join(map(str, self.widths)) + ("," if self.depth == 1 else "")
        shape = str(self.depth) if self.is_chain else tree
        shape += f"@{self.vocabulary}" if self.vocabulary else ""
        return shape + (f":{self.min_confidence:g}" if self.min_confidence else "")

    @property
    def depth(self) -> int:
        return len(self.widths)

    @property
    def is_chain(self) -> bool:
        return all(width == 1 for width in self.widths)

    @property
    def levels(self) -> list[int]:
        """Each node's distance from node 0."""
        level_lists = ([level] * width for level, width in enumerate((1, *self.widths)))
        return list(itertools.chain(*level_lists))

    @property
    def node_count(self) -> int:
        """The tokens that the trunk verifies in a round, including node 0."""
        return 1 + sum(self.widths)

    @property
    def history_length(self) -> int:
        """The latest positions whose hidden states a round can read or write."""
        return self.depth + self.node_count + 2

    def check_vocabulary(self, token_count: int) -> None:
        limit = min(self.vocabulary or token_count, token_count)
        require(max(self.widths, default=0) <= limit, f"draft={self} is wider than its vocabulary.")
