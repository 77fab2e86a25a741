"""mtp_d_moe at the quickstart's size: MTP-D on eight experts, two of them active.

    jaxmtp --config=quickstart_moe

Cost: a few minutes on two CPU cores, without network access.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("quickstart")
    config.model.experts.count = 8
    config.model.experts.active = 2
    config.model.experts.ffn_width = 192
    config.objective.name = "mtp_d"
    config.objective.top_n = 160
    return config
