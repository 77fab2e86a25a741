"""The output of a job, and its counts."""

import dataclasses
from collections.abc import Iterable, Mapping

# Each count's key in `--json`, with its label in the summary.
COUNT_LABELS = {
    "records": "records regenerated",
    "replies": "replies",
    "tokens": "tokens generated",
    "truncated_replies": "replies truncated at the token limit",
    "too_long_records": "records skipped because the first prompt does not fit",
    "empty_records": "records skipped because they have no prompt or no loss",
    "dropped_turns": "later turns dropped because the prompt does not fit or render",
    "unmatched_tool_calls": "tool results whose function the new reply does not name",
    "masked_replies": "replies given weight 0 because the template omits their only text",
    "omitted_special_tokens": "special tokens omitted from the text of replies",
}


@dataclasses.dataclass
class Result:
    """The output of one job, or of all the jobs in a file."""

    text: str = ""  # JSON Lines.
    counts: dict[str, int] = dataclasses.field(default_factory=dict)
    notes: list[str] = dataclasses.field(default_factory=list)  # What was skipped, and where.


def merge_results(results: list[Result]) -> Result:
    return Result(
        "".join(result.text for result in results),
        sum_counts(result.counts for result in results),
        [note for result in results for note in result.notes],
    )


def sum_counts(parts: Iterable[Mapping[str, int]]) -> dict[str, int]:
    totals = dict.fromkeys(COUNT_LABELS, 0)
    for counts in parts:
        for name, count in counts.items():
            totals[name] += count
    return totals


def summarize_counts(counts: Mapping[str, int]) -> str:
    return ", ".join(f"{counts[n]:,} {label}" for n, label in COUNT_LABELS.items() if counts[n])
