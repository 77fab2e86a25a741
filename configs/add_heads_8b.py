"""Adds draft heads to Qwen3-8B on one H100, with the trunk frozen in bfloat16.

    jaxmtp --config=add_heads_8b [--config.init_from=MODEL]

It regenerates 100M tokens and trains on 262M, prompts included. The repository's docs/add_heads.md
gives the estimated cost, also for 32B and 70B models. This preset has not been trained, so it has
no score.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.init_from = "Qwen/Qwen3-8B"
    config.freeze = ("trunk",)
    config.steps = 4000
    config.batch_size = 32
    config.seq_len = 2048
    config.checkpoint_every = 500
    config.keep_checkpoints = 2
    config.validate_every = 500

    config.model.remat = "none"
    config.model.mtp.depth = 3
    config.model.mtp.modules = 1
    config.objective.name = "kl_mtp"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.weight_decay = 0.0

    config.data.train = "hf://datasets/HuggingFaceTB/smol-smoltalk/data/train-*.parquet"
    config.data.own_tokens = 100_000_000
    return config
