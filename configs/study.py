"""A model small enough to compare objectives on a CPU, with several seeds each.

    jaxmtp --config=study --config.data.train='corpus/*.jsonl'

The repository's docs/study.md gives the full comparison's command, its cost and its results.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("quickstart")
    config.steps = 600
    config.batch_size = 16
    config.checkpoint_every = 300
    config.keep_checkpoints = 1
    config.validate_every = 150
    config.validation_batches = 16
    config.sample_prompt = ""

    config.model.vocab_size = 1024
    config.model.layers = 6
    config.model.width = 96
    config.model.ffn_width = 256
    return config
