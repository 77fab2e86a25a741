"""HumanEval and MBPP with lm-eval's prompts, and a local runner instead of its downloaded one."""

from collections.abc import Mapping
from typing import Any

from jaxmtp.evaluation import code_execution

type Doc = Mapping[str, Any]

_MBPP_EXAMPLE_IDS = range(2, 5)
_MBPP_TEST_IDS = range(11, 511)
MBPP_EXAMPLE_SPLIT = "prompt"

# Each builds a program that raises if the generated code is wrong.
_PROGRAM_BUILDERS = {
    "humaneval": lambda doc, code: (
        f"{doc['prompt']}{code}\n{doc['test']}\ncheck({doc['entry_point']})"
    ),
    "mbpp": lambda doc, code: "\n".join(
        [code, doc.get("test_setup_code") or "", *doc["test_list"]]
    ),
}
TASK_NAMES = tuple(_PROGRAM_BUILDERS)


def get_config_overrides(name: str, sample_count: int) -> dict[str, Any]:
    """Overrides for lm-eval's task config. They replace its functions, so none is imported."""

    def process_results(doc: Doc, results: list[list[str]]) -> dict[str, float]:
        return code_execution.compute_pass_at_k(
            [_PROGRAM_BUILDERS[name](doc, code) for code in results[0]]
        )

    metrics = (f"pass@{k}" for k in code_execution.get_k_values(sample_count))
    config: dict[str, Any] = {
        "repeats": sample_count,
        "filter_list": [
            {"name": "none", "filter": [{"function": "take_first_k", "k": sample_count}]}
        ],
        "process_results": process_results,
        "metric_list": [
            {"metric": metric, "aggregation": "mean", "higher_is_better": True}
            for metric in metrics
        ],
    }
    if name == "mbpp":
        config["process_docs"] = lambda docs: _filter_by_task_id(docs, _MBPP_TEST_IDS)
        config["fewshot_split"] = MBPP_EXAMPLE_SPLIT
        config["fewshot_config"] = {"sampler": "first_n", "process_docs": _select_mbpp_examples}
    return config


def _filter_by_task_id(docs: Any, ids: range) -> Any:
    return docs.select(
        [index for index, task_id in enumerate(docs["task_id"]) if int(task_id) in ids]
    )


def _select_mbpp_examples(docs: Any) -> Any:
    examples = _filter_by_task_id(docs, _MBPP_EXAMPLE_IDS)
    return examples.add_column("is_fewshot", [True] * len(examples)) if examples else examples
