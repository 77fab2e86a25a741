"""Quality benchmarks, run with lm-evaluation-harness."""

import contextlib
import dataclasses
import difflib
import importlib.util
import logging
import math
import os
import re
import statistics
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jaxmtp.errors import UserError, require, require_integer
from jaxmtp.evaluation import code_execution, code_tasks, task_files

_ACCURACY_TASKS = (
    *("lambada_openai", "piqa", "hellaswag", "winogrande"),
    *("arc_easy", "arc_challenge", "openbookqa", "sciq"),
)
PRESETS = {
    "zero_shot": (*_ACCURACY_TASKS, "wikitext"),
    "lambada": ("lambada_openai",),
    "math500": ("minerva_math500",),
}
# lm-eval's directories for the common tasks. Indexing all its tasks takes ten seconds.
_TASK_DIRECTORIES = (
    *("lambada", "piqa", "hellaswag", "winogrande", "arc", "openbookqa", "sciq", "wikitext"),
    *("gsm8k", "minerva_math", "humaneval", "mbpp"),
)
_SAMPLING = {"do_sample": True, "temperature": 0.8, "top_p": 0.95}  # For pass@k.

type Metrics = dict[str, dict[str, float | None]]  # Each has a `value` and a `stderr`.


@dataclasses.dataclass(frozen=True)
class TaskSuite:
    """Tasks whose data is loaded, so that input errors are raised before a model is loaded."""

    manager: Any
    tasks: list[Any]

    @classmethod
    def load(
        cls,
        names: Sequence[str],
        task_data: Mapping[str, str | os.PathLike[str]] | None = None,
        *,
        fewshot: int | None = None,
        samples: int = 1,
        generation: Mapping[str, Any] | None = None,
        run_code: bool = False,
    ) -> "TaskSuite":
        """See `evaluate_tasks`. `generation` overrides the options of generative tasks."""
        require_integer("samples", samples, minimum=1)
        require_integer("fewshot", fewshot or 0, minimum=0)
        requested = list(
            dict.fromkeys(task for name in names for task in PRESETS.get(name, [name]))
        )
        require(requested, "Specify at least one task.")
        paths = {PRESETS.get(n, [n])[0]: os.fspath(p) for n, p in (task_data or {}).items()}
        require(
            "zero_shot" not in (task_data or {}),
            "--task_data takes individual tasks, not zero_shot.",
        )
        for name in paths:
            require(name in requested, f"--task_data names {name}, which is not among --tasks.")
        if code_task_names := [name for name in requested if name in code_tasks.TASK_NAMES]:
            require(
                run_code,
                f"{code_task_names[0]} executes model-generated code. Add --run_code.",
            )
            require(
                code_execution.run_program(""),
                "This system cannot run programs under resource limits.",
            )
        require(
            code_task_names or samples == 1,
            f"--samples applies only to {' and '.join(code_tasks.TASK_NAMES)}.",
        )
        manager = _create_task_manager(requested)

        tasks: list[Any] = []
        for name in requested:
            with _add_task_context(name, paths.get(name)):
                loaded = manager.load(
                    [_resolve_task(manager, name, paths.get(name), fewshot, samples)]
                )
            for task_name, task in loaded["tasks"].items():
                is_code = task_name in code_task_names
                require(is_code or not task.config.unsafe_code, _describe_unsafe_task(task_name))
                if fewshot is not None:
                    task.set_config("num_fewshot", fewshot)
                if shot_count := task.config.num_fewshot:
                    available_count = len(task.fewshot_docs() or ())
                    require(
                        shot_count <= available_count,
                        f"{task_name} has {available_count} few-shot examples, but requires "
                        f"{shot_count}. Lower --fewshot.",
                    )
                if task.config.output_type == "generate_until":
                    sampling = _SAMPLING if is_code and samples > 1 else {}
                    task.set_config("generation_kwargs", sampling | dict(generation or {}), True)
            top_level_groups = list(loaded["groups"].values())[:1]
            tasks += top_level_groups or loaded["tasks"].values()
        return cls(manager, tasks)

    def run(self, model: Any, limit: int | None = None) -> dict[str, Metrics]:
        """`model` is any of the harness's model classes."""
        import lm_eval

        with contextlib.redirect_stdout(sys.stderr):
            output = lm_eval.simple_evaluate(
                model,
                tasks=self.tasks,
                task_manager=self.manager,
                limit=limit,
                bootstrap_iters=1000,
                log_samples=False,
                torch_random_seed=None,
                # `load` accepts only the code tasks with a local runner.
                confirm_run_unsafe_code=True,
            )
        results = {name: _parse_metrics(values) for name, values in output["results"].items()}
        if all(name in results for name in _ACCURACY_TASKS):
            scores = [
                results[n].get("acc_norm", results[n]["acc"])["value"] for n in _ACCURACY_TASKS
            ]
            mean = statistics.fmean(score or 0 for score in scores)
            results["zero_shot"] = {"average": {"value": mean, "stderr": None}}
        return results


def evaluate_tasks(
    model: Any,
    tasks: str | Sequence[str],
    task_data: Mapping[str, str | os.PathLike[str]] | None = None,
    *,
    limit: int | None = None,
    **options: Any,
) -> dict[str, Metrics]:
    """Returns each task's metrics, with their standard errors.

    Args:
      model: From `load` or `train`.
      tasks: Presets, the harness's names, or paths of its YAML files.
      task_data: By task, a local file or directory to read instead of the hub's dataset.
      limit: The maximum number of rows to score per task.
      **options: `fewshot`, `samples` (for pass@k), `generation` (as the harness's `gen_kwargs`),
        and `run_code`, without which no generated code is run.
    """
    suite = TaskSuite.load(
        tasks.split(",") if isinstance(tasks, str) else tasks, task_data, **options
    )
    from jaxmtp.evaluation.harness import HarnessModel

    return suite.run(HarnessModel(model), limit)


def _create_task_manager(names: Sequence[str]) -> Any:
    require(
        importlib.util.find_spec("lm_eval"),
        "Tasks need the eval extra: pip install 'lm-eval[math]>=0.4.13,<0.5'",
    )
    os.environ.setdefault("HF_UPDATE_DOWNLOAD_COUNTS", "0")  # It reports even local reads.
    os.environ.setdefault("DISABLE_MULTIPROC", "1")  # A fork can deadlock on JAX's threads.
    import lm_eval.tasks

    for logger_name in ("lm_eval.api.task", "lm_eval.tasks._index"):
        logging.getLogger(logger_name).addFilter(_should_log)

    def list_unknown_tasks(manager: Any) -> list[str]:
        yaml_files = {name for name in names if name.endswith(".yaml") and os.path.isfile(name)}
        return [name for name in names if name not in manager.task_index and name not in yaml_files]

    directories = [
        Path(lm_eval.tasks.__file__).parent / directory for directory in _TASK_DIRECTORIES
    ]
    manager = lm_eval.tasks.TaskManager(include_path=directories, include_defaults=False)
    manager = lm_eval.tasks.TaskManager() if list_unknown_tasks(manager) else manager
    for name in list_unknown_tasks(manager):
        suggestions = difflib.get_close_matches(name, {*PRESETS, *manager.task_index})
        hint = (
            f"Did you mean {' or '.join(suggestions)}?"
            if suggestions
            else "`lm-eval ls tasks` lists all tasks."
        )
        raise UserError(f"There is no task named {name}. {hint}")
    return manager


def _resolve_task(
    manager: Any, name: str, path: str | None, fewshot: int | None, samples: int
) -> Any:
    """The task's lm-eval name or, if it needs overrides, its config."""
    from lm_eval.tasks._yaml_loader import load_yaml

    entry = manager.task_index.get(name)
    is_code = name in code_tasks.TASK_NAMES
    require(
        is_code or not (entry and (entry.cfg or {}).get("unsafe_code")), _describe_unsafe_task(name)
    )
    if not (path or is_code):
        return name
    file = entry.yaml_path if entry else name
    config = load_yaml(file, resolve_func=not is_code) if file else {}
    require(
        isinstance(config.get("task"), str),
        f"--task_data requires a single task, but {name} is a group.",
    )
    config |= code_tasks.get_config_overrides(name, samples) if is_code else {}
    config |= {} if fewshot is None else {"num_fewshot": fewshot}
    return config | (task_files.get_config_overrides(config, path) if path else {})


def _should_log(record: logging.LogRecord) -> bool:
    """Filters out lm-eval's warnings about local files and a partial index."""
    return not re.search("Custom kwargs|overrides existing task", record.getMessage())


def _describe_unsafe_task(name: str) -> str:
    return (
        f"{name} would run generated code without limits. Use {' or '.join(code_tasks.TASK_NAMES)}."
    )


@contextlib.contextmanager
def _add_task_context(name: str, path: str | None) -> Iterator[None]:
    try:
        yield
    except UserError:
        raise
    except Exception as error:  # A task runs its own templates and functions.
        reason = f"{type(error).__name__}: {str(error).strip().partition('\n')[0]}"
        if path:
            raise UserError(f"{path} does not match the schema of {name}: {reason}") from error
        raise UserError(
            f"{name} could not be loaded: {reason}\nTo run offline, pass --task_data {name}=FILE."
        ) from error


def _parse_metrics(values: Mapping[str, Any]) -> Metrics:
    """The harness's keys are "metric,filter" and "metric_stderr,filter"."""

    def to_finite_float(value: Any) -> float | None:
        return float(value) if isinstance(value, int | float) and math.isfinite(value) else None

    keys = (key.split(",", 1) for key in values if "," in key and "_stderr," not in key)
    return {
        name if filter_name == "none" else f"{name} ({filter_name})": {
            "value": to_finite_float(values[f"{name},{filter_name}"]),
            "stderr": to_finite_float(values.get(f"{name}_stderr,{filter_name}")),
        }
        for name, filter_name in keys
    }
