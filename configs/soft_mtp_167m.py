"""Soft-MTP at 167M parameters (178M with its three heads), on 31B tokens of FineWeb-Edu.

    jaxmtp --config=soft_mtp_167m

Cost: 6.1e19 FLOPs, and 63 GB of tokens.
The paper's score: a lower next-token loss than MTP's, though NTP scores higher zero-shot at 167M.

To chain the heads as the paper does, add --config.model.mtp.chaining=pre_norm.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.model.width = 512
    config.model.ffn_width = 1408
    config.optimizer.learning_rate = 2e-3
    return config
