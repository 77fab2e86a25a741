"""A Soft-MTP model with 30M parameters, for comparisons that take minutes per run on one GPU.

    jaxmtp --config=study_30m [--config.data.train='corpus/*.jsonl']

It trains on 393M tokens. The repository's docs/study.md gives the estimated cost. This preset has
not been trained, so it has no score.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.steps = 3000
    config.batch_size = 128
    config.seq_len = 1024
    config.checkpoint_every = 1000
    config.keep_checkpoints = 1
    config.validate_every = 250

    config.model.vocab_size = 8192
    config.model.layers = 10
    config.model.width = 384
    config.model.ffn_width = 1024
    config.model.head_dim = 64
    config.optimizer.learning_rate = 4e-3
    config.data.tokenizer = "bpe"
    return config
