"""A sharded corpus: a directory with one token store per shard."""

from etils import epath

from jaxmtp.data.shard_names import find_missing_shards, get_shard_name
from jaxmtp.data.store import TokenStore
from jaxmtp.errors import require
from jaxmtp.utils import files


def open_shards(directory: epath.Path) -> list[TokenStore]:
    """The directory's shards in order, if it has any. A missing shard raises `UserError`."""
    names = files.list_directory(directory) if directory.is_dir() else []
    count, _ = find_missing_shards(str(directory), names)
    if not count:
        return []
    complete_names = [name for name in names if TokenStore.exists(directory / name)]
    complete_count, missing_indices = find_missing_shards(str(directory), complete_names)
    labels = [f"{index}/{count}" for index in (missing_indices if complete_count else range(count))]
    require(
        not labels, f"{directory} lacks the shards {', '.join(labels)}. Prepare them with --shard."
    )
    stores = [TokenStore.open(directory / get_shard_name(i, count)) for i in range(count)]
    require(
        len({store.manifest.outline for store in stores}) == 1,
        f"The shards in {directory} were not all prepared from the same files and settings.",
    )
    return stores
