"""Soft-MTP's math fine-tune: the trunk only, on 4.2B tokens of OpenMathInstruct-2.

    jaxmtp --config=finetune_math --config.init_from=runs/soft_mtp_1b

Cost: 3.4e19 FLOPs at 1.2B. The paper's score: 49.66 on GSM8K (MTP: 48.60).

The paper drops the heads, and --config.objective.name=soft_mtp keeps them. The learning rate and
the prompt template are not from the paper.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.load_config("soft_mtp_1b")
    config.init_from = "runs/soft_mtp_1b"
    config.steps = 8000
    config.objective.name = "ntp"
    config.optimizer.learning_rate = 2e-4

    config.data.train = "hf://datasets/nvidia/OpenMathInstruct-2/data/train-*.parquet"
    config.data.prompt_field = "problem"
    config.data.completion_field = "generated_solution"
    config.data.prompt_template = "Question: {prompt}\nAnswer:\n"
    return config
