import json

import numpy as np
import pytest

import jaxmtp
from jaxmtp.config.schema import DataConfig
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.prompts import read_prompts
from jaxmtp.data.sources import find_files
from jaxmtp.evaluation import acceptance
from jaxmtp.evaluation.speculation import evaluate_drafts
from jaxmtp.main import main
from tests import reference
from tests.helpers import assert_close, make_run_flags
from tests.test_decoding import PROMPTS, make_counting_model, make_four_token_model


def test_acceptance_rates_match_manual_calculation():
    trial_counts = acceptance.count_trials([0, 2, 1, 3, 0, 1], depth=3)
    assert trial_counts.tolist() == [[6, 3, 2], [4, 2, 1]]
    assert_close(acceptance.compute_rates(trial_counts)["car"], np.array([4 / 6, 4 / 9, 2 / 9]))


def test_acceptance_rates_are_unbiased_for_short_sequences():
    rng = np.random.default_rng(0)
    trial_counts = 0
    for _ in range(4000):
        accepted_counts = []
        remaining_tokens = 6
        while remaining_tokens > 0:
            accepted_counts.append(min(rng.geometric(0.3) - 1, 3, remaining_tokens - 1))
            remaining_tokens -= accepted_counts[-1] + 1
        trial_counts += acceptance.count_trials(accepted_counts, 3)
    assert acceptance.compute_rates(trial_counts)["ar"] == pytest.approx([0.7] * 3, abs=0.02)


def test_evaluate_drafts_reports_full_acceptance_for_exact_drafter():
    result = evaluate_drafts(make_counting_model(), [[0], [5, 6]], max_tokens=19, draft=5)
    assert (result["car"], result["tokens_per_round"]) == ([1] * 5, 6)
    assert result["tv"] == pytest.approx([0] * 5, abs=1e-5)


def test_evaluate_drafts_is_deterministic_and_matches_reference_kl():
    model = make_four_token_model()
    first_result, second_result = (evaluate_drafts(model, PROMPTS, max_tokens=30) for _ in range(2))
    assert [first_result[name] for name in ("ar", "kl")] == [
        second_result[name] for name in ("ar", "kl")
    ]
    lower_bound, upper_bound = first_result["intervals"]["tokens_per_round"]
    assert lower_bound < first_result["tokens_per_round"] < upper_bound

    divergences = []
    for prompt, new_tokens in zip(
        PROMPTS, jaxmtp.generate(model, PROMPTS, 30, draft=0).tokens, strict=True
    ):
        logits = model([prompt + new_tokens[:-1]])[:, 0] @ model.readout.T
        divergences += reference.compute_kl(logits[0], logits[2])[
            max(2, len(prompt) - 1) :
        ].tolist()
    assert first_result["kl"][1] == pytest.approx(np.mean(divergences), 1e-4)


@pytest.mark.parametrize(
    ("filename", "contents"),
    [
        ("a.txt", "\ufeffone \r\n\r\ntwo"),
        ("a.jsonl", '{"prompt": "one ", "text": "no"}\n{"text": "two"}'),
        ("a.csv", "id,prompt\n1,one \n2,two\n"),
    ],
)
def test_read_prompts_parses_txt_jsonl_and_csv(filename, contents, tmp_path):
    (tmp_path / filename).write_text(contents)
    assert read_prompts(
        *find_files([str(tmp_path)], ""), Normalizer(DataConfig(), accepts_prompts=True), None
    ) == [
        "one ",
        "two",
    ]


@pytest.mark.slow
def test_cli_trains_generates_and_evaluates(corpus, tmp_path, capsys):
    def run_cli(*arguments, exit_code=0):
        assert main(list(arguments)) == exit_code
        return capsys.readouterr()[exit_code]

    flags = make_run_flags(
        {"data.train": corpus, "steps": 60, "checkpoint_every": 60, "sample_prompt": "the"}
    )
    assert "tokens per round" in run_cli(*flags, f"--workdir={tmp_path}/run")
    model_flag = f"--model={tmp_path}/run"
    trained_model = jaxmtp.load(tmp_path / "run")
    assert trained_model.tokenizer.decode([np.argmax(trained_model.token_counts)]) in (".", " the")

    generate_arguments = "generate", model_flag, "--prompt=the cat"
    speculative_result = json.loads(run_cli(*generate_arguments, "--draft=2", "--json"))
    assert run_cli(*generate_arguments, "--draft=0") == speculative_result["text"] + "\n"
    assert sum(speculative_result["accepted"]) > 0

    (tmp_path / "prompts.txt").write_text("the cat\na dog\n")
    evaluate_arguments = "evaluate", model_flag, f"--prompts={tmp_path}/*.txt"
    evaluation = json.loads(run_cli(*evaluate_arguments, "--max_tokens=8", "--json"))
    (result,) = evaluation["files"].values()
    assert (result["prompts"], len(result["car"])) == (2, 2)
    assert "speed-up" in run_cli(*evaluate_arguments, "--max_tokens=8")
    sharded_results = json.loads(
        run_cli(*evaluate_arguments, "--max_tokens=8", "--tensor=2", "--json")
    )["files"]
    assert [
        (sharded_result["car"], sharded_result["tv"]) for sharded_result in sharded_results.values()
    ] == [(result["car"], pytest.approx(result["tv"], 1e-4))]
    assert "prompts.txt: Prompt 1" in run_cli(*evaluate_arguments, exit_code=1)
