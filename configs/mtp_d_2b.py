"""MTP-D on a dense 2B model with four heads, on 350B tokens of FineWeb-Edu.

    jaxmtp --config=mtp_d_2b

Cost: 6.3e21 FLOPs, which requires a TPU pod, and 700 GB of tokens.
The paper's score: the fourth head's cumulative acceptance is 53.0% on AGIEval-en (MTP: 45.5%), with
a next-token loss within 0.007 of MTP's.

kv_heads, ffn_width, alpha and the tokenizer are not from the paper. The paper's tokenizer (122,880
tokens) is not public, so top_n is scaled from 10,000 to the same 8% of GPT-2's vocabulary.
"""

from ml_collections import ConfigDict

import jaxmtp


def get_config() -> ConfigDict:
    config = jaxmtp.default_config()
    config.steps = 10_430
    config.batch_size = 8192
    config.seq_len = 4096
    config.log_every = 1
    config.checkpoint_every = 100
    config.validate_every = 100
    config.validation_batches = 1

    config.model.vocab_size = 50_304
    config.model.layers = 32
    config.model.width = 2048
    config.model.head_dim = 128
    config.model.kv_heads = 4
    config.model.ffn_width = 6144
    config.model.mtp.depth = 4

    config.objective.name = "mtp_d"
    config.objective.alpha = 0.3
    config.objective.beta = 0.5
    config.objective.top_n = 4096

    config.optimizer.name = "adamw"
    config.optimizer.learning_rate = 3e-4
    config.optimizer.final_learning_rate = 0.0
    config.optimizer.warmup = 1000 / 10_430

    config.data.train = "hf://datasets/HuggingFaceFW/fineweb-edu/sample/350BT"
    config.data.tokenizer = "openai-community/gpt2"
    config.data.holdout = 0.0001
    return config
