"""Opens a stored model: a run or one of its checkpoints, a saved model, or a Hugging Face one."""

import os

from jax.typing import DTypeLike

from jaxmtp.config.model import remove_custom_drafter
from jaxmtp.config.schema import DataConfig
from jaxmtp.data import frequencies, tokenizer
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.hf import config_json
from jaxmtp.hf.drafter_config import is_drafter_config
from jaxmtp.language_model import Model
from jaxmtp.loading import saved
from jaxmtp.loading.hugging_face import StoredHuggingFaceModel
from jaxmtp.loading.run import StoredRun
from jaxmtp.loading.stored import StoredModel as StoredModel
from jaxmtp.runs import checkpoints
from jaxmtp.runs.metadata import RunMetadata
from jaxmtp.utils import hub


def load(
    model: str | os.PathLike[str],
    dtype: DTypeLike = "float32",
    *,
    drafter: str | os.PathLike[str] | None = None,
) -> Model:
    """Loads a model. Under `jax.set_mesh`, each device reads only its own shards.

    Args:
      model: A run's workdir, WORKDIR/checkpoints/STEP, a result of `save`, a Hugging Face directory
        or a hub name.
      dtype: The dtype of the parameters and matmuls: float32 or bfloat16.
      drafter: The directory or hub name of a DSpark or DFlash checkpoint for `model`. It replaces
        the model's own heads or drafter. For a model with `model.custom_drafter`, it is that
        field's value, without which no code is imported and only the trunk is loaded.
    """
    return open_model(model, drafter).load(dtype)


def open_model(
    model: str | os.PathLike[str], drafter: str | os.PathLike[str] | None = None
) -> StoredModel:
    if drafter:
        return open_model(model).attach_drafter(drafter)
    name = os.fspath(model)
    directory = hub.fetch_model_files(
        model, (*config_json.FILES, *tokenizer.DOWNLOAD_PATTERNS, frequencies.FILE)
    )
    directory, step = checkpoints.split_checkpoint_path(directory)
    is_run = RunMetadata.exists(directory)
    is_saved = (directory / saved.FILE).exists()
    require(
        is_run or is_saved or (directory / "config.json").exists(),
        f"{directory} is not a model: it contains neither a run's run.json nor a config.json.",
    )
    model_tokenizer = Tokenizer.load(directory) if (directory / "tokenizer.json").exists() else None
    if is_run:
        metadata = RunMetadata.read(directory)
        config = metadata.trained_model
        fields = name, directory, remove_custom_drafter(config), model_tokenizer
        return StoredRun(*fields, metadata.config.data, metadata, step, custom_config=config)
    if is_saved:
        return saved.SavedModel.open(name, directory, model_tokenizer)
    require(
        not is_drafter_config(config_json.read_object(directory / "config.json")),
        f"{model} is a drafter, which needs its target. Use --model=TARGET --drafter={model}, "
        "`drafter=` in Python, or init_from=TARGET with init_drafter in training.",
    )
    config = config_json.read_config(directory)
    return StoredHuggingFaceModel(name, directory, config, model_tokenizer, DataConfig())
