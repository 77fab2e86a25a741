"""Short ablations of a laptop preset, scored in tokens per round on held-out prompts."""

import argparse
import itertools
import tempfile
from pathlib import Path

import numpy as np

import jaxmtp
from benchmarks.tables import format_markdown_table
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import DataConfig
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.prompts import read_prompts
from jaxmtp.data.sources import find_files
from jaxmtp.evaluation import acceptance

PROMPT_COUNT = 12
BASE_OVERRIDES = {
    "add_heads": {
        "steps": "80",
        "batch_size": "2",
        "validate_every": "0",
        "init_heads": "gain",
        "model.mtp.depth": "2",
        "model.mtp.modules": "1",
        "objective.name": "kl_mtp",
        "objective.divergence": "kl",
        "optimizer.learning_rate": "3e-3",
        "data.own_tokens": "20000",
    },
    "add_drafter": {"steps": "100", "validate_every": "0", "data.own_tokens": "0"},
}
DEFAULT_ABLATIONS = {
    "add_heads": [
        "steps=80",
        "init_heads=random",
        "init_heads=last_block",
        "data.own_tokens=0",
        "model.mtp.modules=0",
        "objective.name=mtp",
        "objective.divergence=log_acceptance",
        "optimizer.learning_rate=1e-2",
    ],
    "add_drafter": [
        "steps=100",
        "model.drafter.markov_rank=64",
        "model.drafter.markov_rank=64+objective.kl_weight=0",
    ],
}


def read_test_prompts(corpus: str) -> dict[str, list[list[dict[str, str]]]]:
    """Per domain, prompts after those that the manual's results use."""
    normalizer = Normalizer(DataConfig(), accepts_prompts=True)
    files = find_files([f"{corpus}/test", str(Path(__file__).with_name("general_prompts.txt"))], "")
    return {
        Path(file.path).stem: [
            [{"role": "user", "content": text}]
            for text in read_prompts(file, normalizer, 2 * PROMPT_COUNT)[PROMPT_COUNT:]
        ]
        for file in files
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("preset", choices=BASE_OVERRIDES)
    parser.add_argument(
        "--corpus", required=True, help="the output directory of benchmarks.chat_corpus"
    )
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--changes", nargs="+", help="NAME=VALUE, or several joined by +")
    flags = parser.parse_args()

    prompts = read_test_prompts(flags.corpus)
    base = BASE_OVERRIDES[flags.preset] | {"data.train": f"{flags.corpus}/train.jsonl"}
    rows = []
    for ablation in flags.changes or DEFAULT_ABLATIONS[flags.preset]:
        changes = dict(override.split("=") for override in ablation.split("+"))
        with tempfile.TemporaryDirectory() as workdir:
            model = jaxmtp.train(resolve_config(flags.preset, base | changes), workdir).model
        depth = model.config.draft_depth
        result = jaxmtp.generate(
            model, list(itertools.chain(*prompts.values())), 48, flags.temperature, draft=depth
        )
        trials = (acceptance.count_trials(counts, depth) for counts in result.accepted)
        rows.append({"Change": ablation})
        for domain, domain_prompts in prompts.items():
            total = np.sum(list(itertools.islice(trials, len(domain_prompts))), axis=0)
            rows[-1][domain] = f"{acceptance.compute_rates(total)['tokens_per_round']:.2f}"
        print(rows[-1], flush=True)
    print(format_markdown_table(rows))


if __name__ == "__main__":
    main()
