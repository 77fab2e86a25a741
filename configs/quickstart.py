"""A small Soft-MTP model and its tokenizer, trained on the Python standard library.

    jaxmtp --config=quickstart

Cost: about two minutes on two CPU cores, without network access.
Score: validation loss decreases from 7.6 to about 4.3.
"""

import glob
import os

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.steps = 400
    config.batch_size = 8
    config.seq_len = 128
    config.checkpoint_every = 100
    config.validate_every = 100
    config.validation_batches = 8
    config.sample_prompt = "def main():"

    config.model.vocab_size = 2048
    config.model.layers = 4
    config.model.width = 128
    config.model.head_dim = 32
    config.model.ffn_width = 384
    config.model.remat = "none"
    config.model.mtp.depth = 3

    config.optimizer.learning_rate = 6e-3

    config.data.train = os.path.join(glob.escape(os.path.dirname(os.__file__)), "*.py")
    config.data.tokenizer = "bpe"
    config.data.holdout = 0.05
    return config
