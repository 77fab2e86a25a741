"""Soft-MTP at 332M parameters (357M with its three heads), on 31B tokens of FineWeb-Edu.

    jaxmtp --config=soft_mtp_332m

Cost: 1.1e20 FLOPs, and 63 GB of tokens.
The paper's score: a lower next-token loss than MTP's, though NTP scores higher zero-shot at 332M.

To chain the heads as the paper does, add --config.model.mtp.chaining=pre_norm.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.model.width = 768
    config.model.ffn_width = 2048
    config.optimizer.learning_rate = 1.5e-3
    return config
