"""Soft-MTP at 689M parameters (745M with its three heads), on 31B tokens of FineWeb-Edu.

    jaxmtp --config=soft_mtp_689m

Cost: 2.0e20 FLOPs, and 63 GB of tokens.
The paper's score: a lower loss than MTP's, for the next token and for the heads.

To chain the heads as the paper does, add --config.model.mtp.chaining=pre_norm.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.model.width = 1152
    config.model.ffn_width = 3072
    config.optimizer.learning_rate = 1.25e-3
    return config
