"""Parses records of token ids, with the masks that other trainers store beside them."""

import numpy as np
from jaxtyping import Int

from jaxmtp.data.conversations import decode_json_field
from jaxmtp.data.examples import IGNORED_LABEL, TokenSequence
from jaxmtp.data.records import Record
from jaxmtp.errors import UserError, require

_MASK_FIELDS = ("loss_mask", "completion_mask", "assistant_masks", "assistant_mask")
LOSS_FIELDS = ("labels", *_MASK_FIELDS)
# They mark the boundaries of several documents in one record.
_PACKING_FIELDS = ("position_ids", "segment_ids", "seq_lengths")
FIELDS = ("input_ids", "attention_mask", *LOSS_FIELDS, *_PACKING_FIELDS)


def parse_token_record(record: Record) -> TokenSequence:
    """Removes padding. A token has a loss only if every mask that is present gives it one."""
    location = record.location
    ids = _parse_array(record, "input_ids")
    names = [name for name in FIELDS[1:] if record.fields.get(name) not in (None, "")]
    arrays = {name: _parse_array(record, name) for name in names}
    lengths = arrays.pop("seq_lengths", ())
    for name, array in arrays.items():
        require(
            len(array) == len(ids),
            f"{location}: {name} has {len(array):,} entries, and input_ids has {len(ids):,}.",
        )
        is_mask = name in (*_MASK_FIELDS, "attention_mask")
        require(not is_mask or np.isin(array, (0, 1)).all(), f"{location}: {name} must be 0 or 1.")

    is_unpadded = arrays.pop("attention_mask", np.ones(len(ids))) == 1
    ids = ids[is_unpadded]
    arrays = {name: array[is_unpadded] for name, array in arrays.items()}
    require(
        len(lengths) <= 1
        and (np.diff(arrays.pop("position_ids", [])) == 1).all()
        and not np.diff(arrays.pop("segment_ids", [])).any(),
        f"{location}: its {' or '.join(n for n in _PACKING_FIELDS if n in names)} packs several "
        "documents into one record. Store one document in each record: jaxmtp packs them.",
    )
    if "labels" in arrays:
        labels = arrays["labels"]
        arrays["labels"] = labels != IGNORED_LABEL
        require(
            (labels == ids)[arrays["labels"]].all(),
            f"{location}: labels must repeat input_ids, or be {IGNORED_LABEL} for no loss.",
        )
    return TokenSequence(location, ids, np.all([*arrays.values()], axis=0) if arrays else None)


def _parse_array(record: Record, name: str) -> Int[np.ndarray, " n"]:
    values = decode_json_field(record.fields.get(name) or [], name, record.location)
    allowed_types = {int, float} if name == "input_ids" else {int, bool, float}
    if isinstance(values, list) and set(map(type, values)) <= allowed_types:
        array = np.array(values)
        if array.dtype != object and (np.abs(array) < 2**31).all() and (array % 1 == 0).all():
            return array.astype(np.int32)
    raise UserError(f"{record.location}: {name} must be a list of integers.")
