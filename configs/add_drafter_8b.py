"""Trains a DSpark block drafter for Qwen3-8B on accelerators, with the trunk frozen in bfloat16.

    jaxmtp --config=add_drafter_8b [--config.init_from=MODEL]

The drafter's shape and the loss are the DSpark paper's, with far fewer tokens: it regenerates 200M
and trains on 786M, prompts included. The repository's docs/block_drafter.md gives the estimated
cost. This preset has not been trained, so it has no score.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.init_from = "Qwen/Qwen3-8B"
    config.freeze = ("trunk",)
    config.steps = 6000
    config.batch_size = 32
    config.seq_len = 4096
    config.checkpoint_every = 500
    config.keep_checkpoints = 2
    config.validate_every = 500

    config.model.remat = "none"
    config.model.drafter.layers = 5
    config.objective.name = "dspark"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.warmup = 0.04
    config.optimizer.weight_decay = 0.0

    config.data.train = "hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet"
    config.data.own_tokens = 200_000_000
    return config
