"""Training, regeneration, evaluation and generation read records the same way."""

import json
import re

import pytest
import tokenizers

import jaxmtp
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.decoding.prompts import encode_prompts
from jaxmtp.main import main
from tests.data_helpers import (
    TOOL_TEMPLATE,
    decode_ids,
    get_backend,
    make_messages,
    make_tokenizer,
    write_records,
)
from tests.helpers import make_random_model, make_run_config, make_tiny_config

TOKENIZER = make_tokenizer("{{ greeting }}" + TOOL_TEMPLATE)
PROMPT = "<|start|>user:{}<|end|>\n<|start|>assistant:"


@pytest.fixture(scope="module")
def base_directory(tmp_path_factory):
    config = make_tiny_config(depth=1, vocab_size=TOKENIZER.vocab_size, layers=1)
    directory = tmp_path_factory.mktemp("base")
    jaxmtp.export(make_random_model(config).replace(tokenizer=TOKENIZER), directory)
    return directory


@pytest.fixture
def evaluated_prompts(monkeypatch):
    """Replaces the timing of drafts, and collects the text of the prompts that reach it."""
    texts = []

    def record_prompts(model, prompts, *_, **__):
        texts.extend(map(decode_ids, prompts))
        return {}

    monkeypatch.setattr("jaxmtp.evaluation.speculation.evaluate_drafts", record_prompts)
    monkeypatch.setattr("jaxmtp.commands.tables.format_drafts", lambda *_: "")
    return texts


@pytest.mark.slow
def test_evaluate_reads_files_with_the_runs_settings(base_directory, tmp_path, evaluated_prompts):
    pairs = [{"question": f"q{n}", "answer": "yes", "topic": "t"} for n in range(40)]
    validation = write_records(tmp_path / "validation.jsonl", pairs[:4])
    settings = {
        "init_from": base_directory,
        "steps": 2,
        "data.train": write_records(tmp_path / "train.jsonl", pairs[4:]),
        "data.prompt_field": "question",
        "data.completion_field": "answer",
        "data.prompt_template": "[{topic}] {prompt}: ",
    }
    trained = jaxmtp.train(make_run_config(settings), tmp_path / "run").model
    formatted = [{"prompt": f"[t] q{n}: ", "completion": "yes"} for n in range(4)]
    formatted = write_records(tmp_path / "formatted.jsonl", formatted)
    for model in (trained, jaxmtp.load(tmp_path / "run")):
        actual, expected = jaxmtp.perplexity(model, [validation, formatted]).values()
        assert actual == expected

    flags = f"--model={tmp_path}/run", f"--prompts={validation}", "--max_tokens=4"
    assert main(["evaluate", *flags]) == 0
    assert evaluated_prompts == [f"[t] q{n}: " for n in range(4)]


def test_evaluate_templates_chat_prompts_after_truncating_them(
    base_directory, tmp_path, evaluated_prompts
):
    records = [
        {"messages": make_messages("first question", "reply", "second"), "tools": [{"a": 1}]},
        {"prompt": "plain prompt"},
    ]
    flags = [
        "evaluate",
        f"--model={base_directory}",
        f"--prompts={write_records(tmp_path / 'a.jsonl', records)}",
    ]
    assert main(flags) == 0
    assert evaluated_prompts == ['[{"a": 1}]' + PROMPT.format("first question"), "plain prompt"]
    assert (
        main([*flags, "--chat", "--prompt_tokens=5", '--chat_template_kwargs={"greeting": "G"}'])
        == 0
    )
    assert evaluated_prompts[2:] == [
        'G[{"a": 1}]' + PROMPT.format("first"),
        "G" + PROMPT.format("plain"),
    ]


@pytest.mark.parametrize(
    ("flag", "suggested_flag"), [("--data", "--field"), ("--prompts", "--prompt_field")]
)
def test_evaluate_error_names_a_flag_that_fixes_it(
    flag, suggested_flag, base_directory, tmp_path, capsys, evaluated_prompts
):
    path = write_records(tmp_path / "a.jsonl", [{"body": "some text"}])
    command = ["evaluate", f"--model={base_directory}", f"{flag}={path}"]
    assert main(command) == 1
    assert re.findall(r"Set (\S+)", capsys.readouterr().err) == [suggested_flag]
    assert main([*command, f"{suggested_flag}=body"]) == 0


def test_generate_accepts_a_record_with_template_variables(base_directory):
    record = {"messages": make_messages("Q"), "chat_template_kwargs": {"greeting": "G"}}
    (ids,) = encode_prompts(jaxmtp.load(base_directory), [record], 1)
    assert decode_ids(ids) == "G" + PROMPT.format("Q")


@pytest.mark.parametrize("text_field", ["", "prompt"])
@pytest.mark.slow
def test_regeneration_answers_prompt_records_as_chats(text_field, base_directory, tmp_path, caplog):
    prompts = [f"{'word ' * 7}{n}" for n in range(5)]
    records = [{"prompt": text, "tools": [{"a": 1}]} for text in [*prompts, "long " * 50]]
    settings = {
        "init_from": base_directory,
        "steps": 1,
        "seq_len": 160,
        "data.train": write_records(tmp_path / "a.jsonl", records),
        "data.text_field": text_field,
        "data.own_tokens": 10,
    }
    jaxmtp.train(make_run_config(settings), tmp_path / "run")
    rows = map(json.loads, (tmp_path / "run/own_text/0/000000.jsonl").read_text().splitlines())
    regenerated = {decode_ids(row["input_ids"][: row["labels"].count(-100)]) for row in rows}
    assert regenerated == {'[{"a": 1}]' + PROMPT.format(text) for text in prompts}
    assert re.search(r"128 answers to 5 distinct prompts.* 1 prompts exceeded", caplog.text)


@pytest.mark.parametrize("freeze", ["", "trunk"])
@pytest.mark.slow
def test_training_on_chats_adds_the_end_of_turn_to_the_stop_tokens(
    freeze, base_directory, tmp_path
):
    chats = [{"messages": make_messages(str(n), "a")} for n in range(40)]
    settings = {
        "init_from": base_directory,
        "data.train": write_records(tmp_path / "a.jsonl", chats),
    }
    result = jaxmtp.train(
        make_run_config(settings | {"steps": 1, "freeze": freeze}), tmp_path / "run"
    )
    jaxmtp.export(jaxmtp.load(tmp_path / "run"), tmp_path / "out")
    exported = json.loads((tmp_path / "out/generation_config.json").read_text())["eos_token_id"]
    expected = "<|endoftext|>" + "<|end|>" * (not freeze)
    for ids in (result.model.stop_tokens, jaxmtp.load(tmp_path / "run").stop_tokens, exported):
        assert decode_ids([ids] if isinstance(ids, int) else ids) == expected


def test_training_needs_embedding_rows_only_for_tokens_in_the_data(base_directory, tmp_path):
    backend = tokenizers.Tokenizer.from_str(get_backend().to_str())
    backend.add_tokens(["[PAD]"])
    jaxmtp.export(jaxmtp.load(base_directory), tmp_path / "base")
    Tokenizer(backend.to_str()).save(tmp_path / "base")
    texts = [{"text": f"document number {n}"} for n in range(40)]
    settings = {"init_from": tmp_path / "base", "steps": 1, "data.train": tmp_path / "a.jsonl"}
    write_records(tmp_path / "a.jsonl", texts)
    model = jaxmtp.train(make_run_config(settings), tmp_path / "run").model
    assert len(model.token_counts) == model.config.vocab_size == backend.token_to_id("[PAD]")
    write_records(tmp_path / "a.jsonl", [*texts, {"text": "[PAD]"}])
    with pytest.raises(jaxmtp.UserError, match=f"token id {model.config.vocab_size}"):
        jaxmtp.train(make_run_config(settings), tmp_path / "other")
