"""Extends a finished mtp_d_2b run from 4 heads to 8, on 70B more tokens.

    jaxmtp --config=mtp_d_2b_to_8 --config.init_from=runs/mtp_d_2b

The new modules are initialized by cycling through the first four. All other parameters are frozen.
Cost: see `jaxmtp plan`. The paper's finding: copying four modules outperforms copying one.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("mtp_d_2b")
    config.init_from = "runs/mtp_d_2b"
    config.freeze = ("trunk", "head_1", "head_2", "head_3", "head_4")
    config.model.mtp.depth = 8
    config.steps = 2086
    config.seed = 1
    config.optimizer.warmup = 0.0
    return config
