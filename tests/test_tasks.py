"""Tests benchmark tasks loaded from local files and the execution of generated programs."""

import json
import time

import psutil
import pytest
from lm_eval.api.model import LM

import jaxmtp
from jaxmtp.evaluation import code_execution
from jaxmtp.evaluation.tasks import TaskSuite
from jaxmtp.main import main


def make_mbpp_row(task_id):
    assertions = [f"assert add_{task_id}({x}) == {x + task_id}" for x in range(3)]
    code = f"def add_{task_id}(x):\r\n  return x + {task_id}"
    return {"task_id": task_id, "text": f"Add {task_id}.", "code": code, "test_list": assertions}


GSM8K_ROWS = [{"question": "What is 1,000 + 7?", "answer": "Add.\n#### 1,007"}]
# Task name -> (rows by filename, metric name, correct answer, incorrect answer).
TASK_CASES = {
    "gsm8k": (
        {
            "test.jsonl": GSM8K_ROWS,
            "train.jsonl": [{"question": f"{n} + 1?", "answer": f"#### {n + 1}"} for n in range(5)],
        },
        "exact_match (strict-match)",
        " So.\n#### 1007",
        " So.\n#### 1008",
    ),
    "math500": (
        {"test.jsonl": [{"problem": "Halve 1.", "solution": "It is $\\boxed{\\frac{1}{2}}$."}]},
        "math_verify",
        " $\\boxed{0.5}$",
        " $\\boxed{2}$",
    ),
    "humaneval": (
        {
            "problems.jsonl": [
                {
                    "prompt": "def twice(x):\n",
                    "test": "def check(f):\n    assert f(3) == 6",
                    "entry_point": "twice",
                }
            ]
        },
        "pass@1",
        "    return 2 * x",
        "    return x",
    ),
    "mbpp": (
        {"mbpp.jsonl": [make_mbpp_row(task_id) for task_id in (1, 2, 3, 4, 11, 511)]},
        "pass@1",
        make_mbpp_row(11)["code"],
        "def add_11(x): return x",
    ),
}


class StubLM(LM):
    loglikelihood = loglikelihood_rolling = None

    def __init__(self, *answers):
        super().__init__()
        self.answers = answers

    def generate_until(self, requests):
        self.request_args = [request.args for request in requests]
        return list(self.answers)


def write_jsonl_files(directory, rows_by_filename):
    for filename, rows in rows_by_filename.items():
        (directory / filename).write_text("".join(json.dumps(row) + "\n" for row in rows))
    return directory


@pytest.mark.parametrize("task_name", TASK_CASES)
def test_suite_scores_correct_answer_one_and_incorrect_answer_zero(task_name, tmp_path):
    files, metric_name, *answers = TASK_CASES[task_name]
    suite = TaskSuite.load(
        [task_name], {task_name: write_jsonl_files(tmp_path, files)}, run_code=True
    )
    for answer, expected in zip(answers, (1, 0), strict=True):
        (metrics,) = suite.run(model := StubLM(answer)).values()
        assert metrics[metric_name]["value"] == expected
    prompt = model.request_args[0][0]
    assert prompt.count("Question:") == (6 if task_name == "gsm8k" else 0)
    assert prompt.count("[DONE]") == (3 if task_name == "mbpp" else 0)


def test_suite_loads_only_evaluation_split(tmp_path):
    label_by_filename = {"piqa.valid.jsonl": 1, "piqa.test.jsonl": -1, "piqa.train.jsonl": 0}
    row = {"goal": "a", "sol1": "b", "sol2": "c"}
    write_jsonl_files(
        tmp_path,
        {filename: [row | {"label": label}] for filename, label in label_by_filename.items()},
    )
    (task,) = TaskSuite.load(["piqa"], {"piqa": tmp_path}).tasks
    assert list(task.eval_docs["label"]) == [1]


def test_suite_computes_pass_at_k(tmp_path):
    files, _, correct_answer, incorrect_answer = TASK_CASES["humaneval"]
    task_data = {"humaneval": write_jsonl_files(tmp_path, files)}
    model = StubLM(incorrect_answer, correct_answer, incorrect_answer, incorrect_answer)
    metrics = TaskSuite.load(["humaneval"], task_data, samples=4, run_code=True).run(model)[
        "humaneval"
    ]
    assert {metric_name: metric["value"] for metric_name, metric in metrics.items()} == {
        "pass@1": 0.25,
        "pass@2": 0.5,
        "pass@4": 1,
    }
    assert model.request_args[0][1]["do_sample"]


@pytest.mark.parametrize(
    "program",
    [
        "raise SystemExit(0)",
        "import os; os._exit(0)",
        "input()",
        f"bytearray({code_execution.MEMORY_BYTES})",
        "open('big', 'wb').truncate(2**30)",
        "import os; os.environ['HF_HUB_OFFLINE']",
        "\0",
    ],
)
def test_code_execution_passes_only_if_program_runs_to_completion(program):
    assert code_execution.run_program("import json")
    assert not code_execution.run_program(program)


def test_code_execution_kills_child_processes_on_timeout(tmp_path):
    pid_file = tmp_path / "pid"
    child_code = f"open({str(pid_file)!r}, 'w').write(str(os.getpid()))"
    program = f"import os, time\nif not os.fork(): {child_code}\ntime.sleep(600)"
    assert not code_execution.run_program(program, timeout=2)
    child_pid = int(pid_file.read_text())
    for _ in range(500):
        if not any(
            process.pid == child_pid and process.info["status"] != "zombie"
            for process in psutil.process_iter(["status"])
        ):
            return
        time.sleep(0.01)
    pytest.fail(f"Child process {child_pid} is still running after the timeout.")


@pytest.mark.parametrize(
    ("task_name", "files", "message"),
    [
        ("humaneval", TASK_CASES["humaneval"][0], "Add --run_code"),
        ("humaneval_64", TASK_CASES["humaneval"][0], "without limits"),
        ("gsm8k", {"test.jsonl": TASK_CASES["gsm8k"][0]["test.jsonl"]}, "train.jsonl"),
        ("lambada", {"a.jsonl": [{"passage": "a b"}]}, "'text' is undefined"),
        (
            "lambada",
            {"a.jsonl": [{"text": "a b"}, {"passage": "a b"}]},
            "row 1 is missing the fields passage",
        ),
        ("lambada", {"a.jsonl": []}, "no rows"),
        ("lambada", {"a.jsonl": [], "dev.jsonl": []}, "its test split"),
        ("piqa", {"a.csv": []}, "Use JSON Lines"),
        ("gsm8k", dict.fromkeys(("a_train.jsonl", "a.jsonl"), GSM8K_ROWS), "1 few-shot examples"),
    ],
)
def test_suite_load_reports_invalid_task_configuration(task_name, files, message, tmp_path):
    with pytest.raises(jaxmtp.UserError, match=message):
        TaskSuite.load([task_name], {task_name: write_jsonl_files(tmp_path, files)})


def test_suite_load_reports_unknown_task_and_missing_extra(monkeypatch):
    monkeypatch.setattr(
        "lm_eval.tasks.TaskManager.__init__.__defaults__", (None, None, False, None)
    )
    with pytest.raises(jaxmtp.UserError, match=r"no task named lambda\. Did you mean lambada"):
        TaskSuite.load(["lambda"])
    monkeypatch.setattr("importlib.util.find_spec", lambda _: None)
    with pytest.raises(jaxmtp.UserError, match=r"pip install 'lm-eval\["):
        TaskSuite.load(["gsm8k"])


def test_evaluate_command_reports_task_metrics_and_perplexity(
    model_with_tokenizer, tmp_path, capsys
):
    jaxmtp.export(model_with_tokenizer, tmp_path / "model")
    (tmp_path / "page.txt").write_text("the cat sat\n")
    write_jsonl_files(tmp_path, {"rows.jsonl": [{"text": "the cat"}, {"text": "a dog ran"}]})
    flags = [f"--model={tmp_path}/model", f"--data={tmp_path}/page.txt", "--tasks=lambada,wikitext"]
    flags += ["--task_data", f"lambada={tmp_path}/rows.jsonl", f"wikitext={tmp_path}/page.txt"]
    assert main(["evaluate", *flags, "--json"]) == 0
    result = json.loads(capsys.readouterr().out)
    (data_metrics,) = result["data"].values()
    task_metrics = result["tasks"]
    assert task_metrics["wikitext"]["bits_per_byte"]["value"] == pytest.approx(
        data_metrics["bits_per_byte"], 1e-5
    )
    assert task_metrics["lambada_openai"]["perplexity"]["stderr"] > 0
    assert main(["evaluate", *flags]) == 0
    assert "word_perplexity" in capsys.readouterr().out
