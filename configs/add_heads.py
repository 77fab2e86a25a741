"""Adds draft heads to a pretrained model, and trains them with the trunk frozen.

    jaxmtp --config=add_heads --config.init_from=MODEL

The repository's docs/add_heads.md gives the cost, the expected score and the ablations.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.freeze = ("trunk",)
    config.steps = 360
    config.batch_size = 4
    config.seq_len = 256
    config.checkpoint_every = 120
    config.keep_checkpoints = 2
    config.validate_every = 120

    config.model.remat = "none"
    config.model.mtp.depth = 2
    config.model.mtp.modules = 1
    config.objective.name = "kl_mtp"
    config.optimizer.learning_rate = 5e-3
    config.optimizer.weight_decay = 0.0

    config.data.train = "hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet"
    config.data.own_tokens = 150_000
    return config
