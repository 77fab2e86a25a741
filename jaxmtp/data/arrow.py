"""Reads the record batches of an Arrow IPC file or stream."""

from collections.abc import Iterator
from typing import Any, BinaryIO

from jaxmtp.errors import UserError, require

_FILE_MAGIC = b"ARROW1"
# Other names of the `input_ids` column.
_ID_COLUMNS = ("ids", "token_ids", "tokens")


def read_batches(stream: BinaryIO) -> Iterator[Any]:
    """Yields each `pyarrow.RecordBatch`."""
    import pyarrow.ipc

    is_file = stream.read(len(_FILE_MAGIC)) == _FILE_MAGIC
    stream.seek(0)
    batches: Iterator[Any]
    try:
        if is_file:
            reader = pyarrow.ipc.open_file(stream)
            batches = map(reader.get_batch, range(reader.num_record_batches))
        else:
            batches = _read_stream(stream)
        yield from map(_rename_id_column, batches)
    except (pyarrow.ArrowInvalid, OSError) as error:
        # pyarrow reports a short read as a plain OSError without an errno.
        if isinstance(error, OSError) and (type(error) is not OSError or error.errno):
            raise
        raise UserError(f"it is truncated, or is not an Arrow file: {error}") from error


def _read_stream(stream: BinaryIO) -> Iterator[Any]:
    import pyarrow.ipc

    reader = pyarrow.ipc.open_stream(stream)
    position = stream.tell()
    for batch in reader:
        position = stream.tell()
        yield batch
    # pyarrow accepts a stream that is truncated between two batches.
    require(stream.tell() > position, "it is truncated: it has no end-of-stream marker.")


def _rename_id_column(batch: Any) -> Any:
    import pyarrow.types

    if "input_ids" in batch.schema.names:
        return batch
    for field in batch.schema:
        value_type = getattr(field.type, "value_type", None)
        if field.name in _ID_COLUMNS and value_type and pyarrow.types.is_integer(value_type):
            return batch.rename_columns({field.name: "input_ids"})
    return batch
