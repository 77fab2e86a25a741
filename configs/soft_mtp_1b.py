"""Soft-MTP at 1.2B parameters (1.27B with its three heads), on 31B tokens of FineWeb-Edu.

    jaxmtp --config=soft_mtp_1b

Cost: 3.2e20 FLOPs (7.3 days on one H200 at the paper's 49,748 tokens/s), and 63 GB of tokens.
The paper's score: WikiText perplexity 17.49 (MTP: 18.16), and 1.70 accepted drafts per round.

The paper chains the heads before the final norm, which serving engines cannot load. To reproduce
it, add --config.model.mtp.chaining=pre_norm.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.steps = 60_000
    config.batch_size = 256
    config.seq_len = 2048

    config.model.vocab_size = 50_304  # GPT-2's 50,257 tokens, padded.
    config.model.layers = 36
    config.model.width = 1536
    config.model.ffn_width = 4096
    config.model.mtp.depth = 3

    config.objective.name = "soft_mtp"
    config.objective.weight = 1.0

    config.optimizer.name = "muon"
    config.optimizer.learning_rate = 1e-3
    config.optimizer.final_learning_rate = 1e-5
    config.optimizer.warmup = 2000 / 60_000

    config.data.train = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/100BT"
    config.data.tokenizer = "openai-community/gpt2"
    config.data.holdout = 0.001
    return config
