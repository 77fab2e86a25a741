"""Soft-MTP's code fine-tune: the trunk only, on 21B tokens of Stack-Edu's Python.

    jaxmtp --config=finetune_code --config.data.train=PATH

Cost: 1.7e20 FLOPs at 1.2B. The paper's score: 43.90 pass@64 on HumanEval (MTP: 40.85).

Stack-Edu contains file IDs but no text, so first download the files as its dataset card describes.
The paper drops the heads, and --config.objective.name=soft_mtp keeps them. The learning rate is not
from the paper.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.init_from = "runs/soft_mtp_1b"
    config.steps = 40_000
    config.objective.name = "ntp"
    config.optimizer.learning_rate = 2e-4

    config.data.train = ()
    config.data.document_masking = True
    return config
