"""Trains a DSpark block drafter for a pretrained model, whose trunk stays frozen.

    jaxmtp --config=add_drafter --config.init_from=MODEL

The repository's docs/block_drafter.md gives the cost, the expected score and the ablations.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.init_from = "HuggingFaceTB/SmolLM2-135M-Instruct"
    config.freeze = ("trunk",)
    config.steps = 360
    config.batch_size = 2
    config.seq_len = 256
    config.checkpoint_every = 120
    config.keep_checkpoints = 2
    config.validate_every = 120

    config.model.remat = "none"
    config.model.drafter.layers = 1
    config.model.drafter.block_size = 4
    config.objective.name = "dspark"
    config.objective.anchors = 64
    config.objective.kl_weight = 1.0
    config.optimizer.learning_rate = 5e-3
    config.optimizer.weight_decay = 0.0

    config.data.train = "hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet"
    config.data.own_tokens = 150_000
    return config
