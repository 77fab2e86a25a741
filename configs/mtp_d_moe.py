"""MTP-D on a 10B mixture of experts, with four dense heads, on 350B tokens of FineWeb-Edu.

    jaxmtp --config=mtp_d_moe

Cost: requires a TPU pod. `jaxmtp plan --config=mtp_d_moe --device=v5p-128` proposes its mesh.
The layer and expert counts are from the paper. The widths and the router are not.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("mtp_d_2b")
    config.model.layers = 22
    config.model.width = 1536
    config.model.remat = "full"
    config.model.experts.count = 128
    config.model.experts.active = 8
    config.model.experts.ffn_width = 768
    return config
