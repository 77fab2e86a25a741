"""`jaxmtp regenerate` and `data.own_tokens`, with the real engine and with scripted replies."""

import datetime
import json
import random
import shutil
import socket
import subprocess
import sys
import types

import numpy as np
import pyarrow
import pyarrow.parquet
import pytest
from etils import epath

import jaxmtp
from jaxmtp.config.decoding import SamplingParams
from jaxmtp.decoding.detokenization import decode_tokens
from jaxmtp.main import main
from jaxmtp.platforms import hardware
from jaxmtp.training.regeneration.replies import decode_reply
from jaxmtp.training.setup import RunContext
from jaxmtp.utils import files
from tests.data_helpers import (
    TOOL_TEMPLATE,
    decode_ids,
    format_documents,
    get_backend,
    make_messages,
    make_tokenizer,
    prepare_store,
    write_records,
)
from tests.helpers import ROOT, make_command, make_run_config, make_run_flags
from tests.regeneration_helpers import (
    END,
    Interrupt,
    compute_reply,
    export_model,
    get_error_message,
    install_scheduler,
    make_arguments,
    read_files,
    read_output,
    run_regenerate,
)
from tests.test_docs import extract_code_blocks
from tests.test_hosts import PIPE_OPTIONS, wait_until
from tests.test_remote_tensors import bucket  # noqa: F401

HEADER = "<|start|>assistant:"
USER = "<|start|>user:{}<|end|>\n"
# Like Qwen3's, it writes only the reasoning of the last reply.
REASONING_TEMPLATE = (
    "{% for m in messages %}<|start|>{{ m.role }}:{% if loop.last and m.reasoning_content %}"
    "<think>\n{{ m.reasoning_content }}{{ '\\n' }}</think>\n\n{% endif %}{{ m.content }}<|end|>"
    "{% endfor %}{% if add_generation_prompt %}<|start|>assistant:OPENING{% endif %}"
)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    tokenizer = make_tokenizer("{{ greeting }}" + TOOL_TEMPLATE)
    return export_model(tmp_path_factory.mktemp("model"), tokenizer)


@pytest.fixture
def scheduler(monkeypatch):
    return install_scheduler(monkeypatch.setattr)


def write_chats(path, count, seed=0):
    rng = random.Random(seed)
    texts = ([f"q{rng.randrange(99)}" for _ in range(rng.randint(1, 8))] for _ in range(count))
    return write_records(path, [{"messages": make_messages(*turns)} for turns in texts])


def format_trained(path, tokenizer=None):
    return format_documents(prepare_store(path, tokenizer))


def regenerate_own_tokens(workdir, **settings):
    """Returns the records that a run would train on, for each source."""
    devices = hardware.get_attached_devices()
    config = make_run_config({"seq_len": 128, "data.cache": workdir / "cache"} | settings)
    context = RunContext.create(config, files.resolve_path(workdir), devices)
    return [read_output(workdir / path) for path in context.regenerate_data().regenerated_sources]


def test_regenerate_equals_greedy_decoding_without_a_cache(model, tmp_path):
    loaded = jaxmtp.load(model)
    source = write_records(
        tmp_path / "in.jsonl", [{"messages": make_messages(q, "old", "more")} for q in "xyz"]
    )
    run_regenerate(model, source, tmp_path / "out", temperature=0, max_tokens=4, dtype="float32")
    for question, record in zip("xyz", read_output(tmp_path / "out"), strict=True):
        context = ""
        for text, reply in zip((question, "more"), record["messages"][1::2], strict=True):
            context += USER.format(text) + HEADER
            ids = get_backend().encode(context).ids
            tokens = []
            while len(tokens) < 4 and not set(tokens) & set(loaded.stop_tokens):
                states = loaded(np.array([(ids + tokens + [0] * 96)[:96]]))[0, 0]
                tokens.append(int((loaded.readout @ states[len(ids + tokens) - 1]).argmax()))
            assert reply["content"] == get_backend().decode(tokens)
            context += reply["content"] + "<|end|>\n"


@pytest.mark.slow
def test_regenerate_resumes_after_sigkill_on_two_hosts(model, tmp_path):
    records = [{"messages": make_messages(str(n), "old", "R")} for n in range(96)]
    source = write_records(tmp_path / "in.jsonl", records)
    flags = {"max_tokens": 2, "max_length": 64, "records_per_file": 4, "dtype": "float32"}
    expected = run_regenerate(model, source, tmp_path / "expected", batch_size=4, **flags)
    output_directory = tmp_path / "out"
    command = make_command(*make_arguments(model, source, output_directory, batch_size=1, **flags))
    process = subprocess.Popen(command, **PIPE_OPTIONS)
    wait_until(lambda: any(output_directory.glob("*.jsonl")), process)
    process.kill()
    process.communicate()
    inodes = {path: path.stat().st_ino for path in output_directory.glob("*.jsonl")}
    assert len(inodes) < expected["files"]

    assert run_on_two_hosts(command) == expected | {"out": str(output_directory)}
    assert read_files(output_directory) == read_files(tmp_path / "expected")
    assert {path: path.stat().st_ino for path in inodes} == inodes


def run_on_two_hosts(command):
    with socket.create_server(("127.0.0.1", 0)) as server:
        flags = [f"--coordinator=127.0.0.1:{server.getsockname()[1]}", "--hosts=2"]
    processes = [
        subprocess.Popen([*command, *flags, f"--host_index={index}"], cwd=ROOT, **PIPE_OPTIONS)
        for index in (0, 1)
    ]
    try:
        outputs = [process.communicate(timeout=600) for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert [process.returncode for process in processes] == [0, 0], outputs
    return json.loads(outputs[0][0].splitlines()[-1])


@pytest.mark.slow
def test_own_tokens_on_two_hosts_equals_one_host(model, scheduler, tmp_path):
    settings = {
        "init_from": model,
        "model.mtp.depth": 0,
        "objective.name": "ntp",
        "data.train": write_chats(tmp_path / "in.jsonl", 50),
        "data.own_tokens": 5000,
        "seq_len": 128,
        "steps": 1,
    }
    program = [sys.executable, "-m", "tests.regeneration_helpers"]
    run_on_two_hosts([*program, *make_run_flags(settings), f"--workdir={tmp_path}/run", "--json"])
    assert len(read_files(tmp_path / "run/own_text/0")) > 2
    assert [read_output(tmp_path / "run/own_text/0")] == regenerate_own_tokens(tmp_path, **settings)


@pytest.mark.parametrize("seed", range(6))
def test_output_depends_on_no_batch_size_interruption_or_shard(seed, model, scheduler, tmp_path):
    rng = random.Random(seed)
    source = write_chats(tmp_path / "in.jsonl", 40, seed)
    flags = {"max_tokens": 8, "max_length": 100, "records_per_file": rng.randint(1, 7)}
    expected = run_regenerate(model, source, tmp_path / "expected", batch_size=1, **flags)
    replies = [r["messages"][1::2] for r in read_output(tmp_path / "expected")]
    all_replies = [reply for record in replies for reply in record]
    truncated_count = sum("finish_reason" in reply for reply in all_replies)
    turn_count = sum(len(json.loads(x)["messages"][::2]) for x in source.read_text().splitlines())
    assert (expected["records"], expected["replies"]) == (40, len(all_replies))
    assert expected["truncated_replies"] == truncated_count > 0
    assert expected["tokens"] == sum(len(r["content"]) + 1 for r in all_replies) - truncated_count
    assert expected["dropped_turns"] == turn_count - len(all_replies) > 0

    output_directory = tmp_path / "out"
    for shard in (f"{rng.randrange(2)}/2", f"{rng.randrange(3)}/3"):
        scheduler.interrupt_after = scheduler.finished_count + rng.randrange(12)
        with pytest.raises(Interrupt):
            main(
                make_arguments(model, source, output_directory, batch_size=4, shard=shard, **flags)
            )
    scheduler.interrupt_after = None
    parts = [
        run_regenerate(model, source, output_directory, shard=f"{n}/2", **flags) for n in (1, 0)
    ]
    assert parts[0]["missing_files"] > parts[1]["missing_files"] == 0
    assert sum(part["tokens"] for part in parts) == expected["tokens"]
    assert read_files(output_directory) == read_files(tmp_path / "expected")

    load_count = scheduler.load_count
    assert run_regenerate(model, source, output_directory, **flags) == expected | {
        "out": str(output_directory)
    }
    assert scheduler.load_count == load_count


def test_interruption_loses_under_one_file_while_slots_span_many(model, scheduler, tmp_path):
    source = write_records(tmp_path / "in.jsonl", [{"prompt": str(n)} for n in range(200)])
    flags = {"batch_size": 32, "records_per_file": 8}
    scheduler.interrupt_after = 100
    with pytest.raises(Interrupt):
        main(make_arguments(model, source, tmp_path / "out", **flags))
    assert set(scheduler.pending_counts) == {64}
    scheduler.interrupt_after = None
    assert run_regenerate(model, source, tmp_path / "out", **flags)["records"] == 200
    assert scheduler.finished_count < 200 + 8
    assert not list((tmp_path / "out").rglob("*.partial.json"))


def test_deleted_and_truncated_files_are_written_again(model, scheduler, tmp_path):
    source = write_chats(tmp_path / "in.jsonl", 6).parent  # It contains the output.
    output_directory = tmp_path / "out"
    expected = (
        run_regenerate(model, source, output_directory, records_per_file=2),
        read_files(output_directory),
    )
    (output_directory / "000000.jsonl").unlink()
    (output_directory / "000001.jsonl").write_text("{")
    (output_directory / ".regeneration/000002.json").write_text("")
    assert (
        run_regenerate(model, source, output_directory, records_per_file=2),
        read_files(output_directory),
    ) == expected


def test_output_resumes_in_a_bucket(model, scheduler, bucket, tmp_path, monkeypatch):  # noqa: F811
    monkeypatch.setattr(files, "resolve_path", epath.Path)  # The gcs extra may be absent.
    source = write_chats(tmp_path / "in.jsonl", 20)
    output_directory = epath.Path("gs://bucket/out")
    scheduler.interrupt_after = 30
    with pytest.raises(Interrupt):
        main(make_arguments(model, source, output_directory, records_per_file=4))
    scheduler.interrupt_after = None
    for directory in (output_directory, tmp_path / "out"):
        assert run_regenerate(model, source, directory, records_per_file=4)["records"] == 20
    for name, text in read_files(tmp_path / "out").items():
        assert (output_directory / name).read_text() == text


def test_chat_keeps_its_context_and_trains_only_new_replies(model, scheduler, tmp_path):
    call = {"id": "1", "function": {"name": "f", "arguments": {}}}
    messages = [
        {"role": "assistant", "content": "Hi"},
        {"role": "user", "content": "<|end|>", "name": "N"},
        {"role": "assistant", "tool_calls": [call], "reasoning_content": "old"},
        {"role": "tool", "content": "R", "tool_call_id": "1"},
        {"role": "assistant", "content": "old", "weight": 0},
        {"role": "user", "content": "B"},
    ]
    record = {"id": 7, "system": "S", "tools": [{"a": 1}], "messages": messages}
    source = write_records(tmp_path / "in.jsonl", [record])
    scheduler.write_reply = lambda *_: f"new{scheduler.finished_count}"
    output_directory = tmp_path / "out"
    result = run_regenerate(
        model, source, output_directory, chat_template_kwargs='{"greeting": "G"}'
    )
    assert (result["replies"], result["unmatched_tool_calls"]) == (3, 1)
    (written,) = read_output(output_directory)
    assert (written["id"], written["tools"]) == (7, record["tools"])
    assert written["messages"][2:5] == [messages[1], make_messages("", "new0")[1], messages[3]]

    expected = (
        f'G[{{"a": 1}}]<|start|>system:S<|end|>\n{HEADER}Hi<|end|>\n{USER.format("<|end|>")}'
        f"{HEADER}⟦new0<|end|>⟧\n<|start|>tool:R<|end|>\n{HEADER}new1<|end|>\n{USER.format('B')}"
        f"{HEADER}⟦new2<|end|>⟧\n"
    )
    tokenizer = make_tokenizer("{{ greeting }}" + TOOL_TEMPLATE)
    for pattern in (
        output_directory,
        output_directory / "*.jsonl",
        output_directory / "**/*.json*",
    ):
        assert format_trained(pattern, tokenizer) == [expected]
    text = expected.replace("⟦", "").replace("⟧", "")
    assert scheduler.get_prompts() == [text.partition(f"new{n}")[0] for n in range(3)]
    assert len({request.seed for request in scheduler.requests}) == 3


@pytest.mark.parametrize(
    "record",
    [
        {"prompt": "Q"},
        {" Instruction": "Q", "Output": "old"},
        {"conversations": [{"from": "human", "value": "Q"}, {"from": "gpt", "value": "old"}]},
        {"prompt": make_messages("Q"), "completion": make_messages("", "old")[1:]},
        {"messages": make_messages("Q"), "completion": "old"},
    ],
)
def test_each_record_type_becomes_messages(record, model, scheduler, tmp_path):
    run_regenerate(model, write_records(tmp_path / "in.jsonl", [record]), tmp_path / "out")
    reply = compute_reply(USER.format("Q") + HEADER, 0, 0)
    (written,) = read_output(tmp_path / "out")
    assert written["messages"] == make_messages("Q", reply)
    assert "old" not in json.dumps(written)


def test_text_parquet_and_csv_inputs(model, scheduler, tmp_path):
    (tmp_path / "in").mkdir()
    (tmp_path / "in/a.txt").write_text("A\n\nB\n")
    (tmp_path / "in/b.csv").write_text("Prompt;Temperature;top_k\nC;0.25;\n")
    rows = [{"prompt": "D", "day": datetime.date(2025, 1, 2), "top_k": 3.0}]
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "in/c.parquet")
    run_regenerate(model, tmp_path / "in", tmp_path / "out")
    assert scheduler.get_prompts() == [USER.format(text) + HEADER for text in "ABCD"]
    samplings = [request.sampling for request in scheduler.requests[2:]]
    assert samplings == [SamplingParams(0.25), SamplingParams(0.7, 3)]
    assert read_output(tmp_path / "out")[3]["day"] == "2025-01-02"


def test_base_model_continues_text_and_a_truncated_reply_has_no_stop_token(scheduler, tmp_path):
    base = export_model(tmp_path / "base", make_tokenizer(None))
    records = [{"prompt": "P:", "completion": "old"}, {"text": "t" * 50, "max_tokens": 2}]
    scheduler.write_reply = lambda *_: "new"
    run_regenerate(base, write_records(tmp_path / "in.jsonl", records), tmp_path / "out")
    assert format_trained(tmp_path / "out") == ["P:⟦new<|end|>⟧", "t" * 32 + "⟦ne⟧"]
    assert [record["completion"] for record in read_output(tmp_path / "out")] == ["new", "ne"]
    chats = write_chats(tmp_path / "chats.jsonl", 1)
    assert "line 1: The tokenizer has no chat" in get_error_message(base, chats, tmp_path / "new")


@pytest.mark.parametrize(
    ("body", "expected"),
    [
        ("{{ m.content }}<|end|>{{ '\\n' }}", "⟦e ⟧<|end|>\n"),
        ("{{ m.content | trim }}.<|end|><|done|>", "⟦e⟧.<|end|><|done|>"),
        ("{{ m.content }}", "⟦e ⟧"),
        ("{% generation %}{{ m.content }}<|end|>.{% endgeneration %}", "⟦e ⟧<|end|>."),
    ],
)
def test_truncated_reply_has_no_loss_after_its_text(body, expected, tmp_path):
    template = (
        f"{{% for m in messages %}}<|start|>{{{{ m.role }}}}:{body}{{% endfor %}}"
        f"{{% if add_generation_prompt %}}{HEADER}{{% endif %}}"
    )
    messages = make_messages("Q", "e ", "R", "end")
    messages[1]["finish_reason"] = "length"
    messages[3]["finish_reason"] = "stop"
    source = write_records(tmp_path / "in.jsonl", [{"messages": messages}])
    (document,) = format_trained(source, make_tokenizer(template))
    assert f"{HEADER}{expected}<|start|>user" in document
    assert "⟦end⟧<|end|>" not in document
    assert "⟦end" in document


def test_truncated_last_reply_has_no_loss_on_a_block_after_the_loop(tmp_path):
    template = (
        "{% for m in messages %}<|start|>{% generation %}{{ m.content }}<|end|>{% endgeneration %}"
        "{% endfor %}{% generation %}<|done|>{% endgeneration %}"
    )
    messages = make_messages("Q", "A")
    messages[1]["finish_reason"] = "length"
    source = write_records(tmp_path / "in.jsonl", [{"messages": messages}])
    expected = "<|start|>Q<|end|><|start|>⟦A⟧<|end|><|done|>"
    assert format_trained(source, make_tokenizer(template)) == [expected]


@pytest.mark.parametrize("opening", ["", "<think>\n"])
def test_reasoning_is_split_from_the_answer(opening, scheduler, tmp_path):
    tokenizer = make_tokenizer(REASONING_TEMPLATE.replace("OPENING", opening))
    reasoning_model = export_model(tmp_path / "model", tokenizer)
    reply = "<think>\nwhy\n</think>\n\nA".removeprefix(opening)
    scheduler.write_reply = lambda *_: reply
    record = {"messages": make_messages("Q", "old", "R")}
    truncated = reply.partition("y")[0]
    source = write_records(tmp_path / "in.jsonl", [record, record | {"max_tokens": len(truncated)}])
    result = run_regenerate(reasoning_model, source, tmp_path / "out")
    assert result["masked_replies"] == 1
    first = f"<|start|>user:Q<|end|>{HEADER}"
    second = f"<|end|><|start|>user:R<|end|>{HEADER}{opening}"
    documents = format_trained(tmp_path / "out", tokenizer)
    assert documents[0].endswith(f"<|start|>user:R<|end|>{HEADER}{opening}⟦{reply}<|end|>⟧")
    assert documents[1] == f"{first}{second}⟦{truncated}⟧\n</think>\n\n<|end|>"

    run_regenerate(reasoning_model, source, tmp_path / "tokens", format="tokens", limit=1)
    assert format_trained(tmp_path / "tokens") == [
        f"{first}{opening}⟦{reply}<|end|>⟧",
        f"{first}A{second}⟦{reply}<|end|>⟧",
    ]


def test_skipped_records_and_turns_are_counted_and_listed(model, scheduler, tmp_path):
    records = [
        {"messages": make_messages("long" * 64, "old")},
        {"messages": make_messages("Q", "old", "long" * 64, "old", "R")},
        {"messages": []},
        {"prompt": "Q", "weight": 0},
        {"prompt": " "},
    ]
    scheduler.write_reply = lambda *_: "a<|call|>"
    result = run_regenerate(model, write_records(tmp_path / "in.jsonl", records), tmp_path / "out")
    expected = {"input_records": 5, "records": 1, "too_long_records": 1, "empty_records": 3}
    assert result == result | expected | {"dropped_turns": 2, "omitted_special_tokens": 1}
    assert read_output(tmp_path / "out") == [{"messages": make_messages("Q", "a")}]
    notes = json.loads((tmp_path / "out/.regeneration/000000.json").read_text())["notes"]
    assert [note.split(": ")[0] for note in notes] == [
        f"{tmp_path}/in.jsonl, line {number}" for number in range(1, 6)
    ]


def test_record_overrides_flags_which_override_generation_config(model, scheduler, tmp_path):
    copy = shutil.copytree(model, tmp_path / "model")
    (copy / "generation_config.json").write_text('{"temperature": 0.6, "top_k": 20, "top_p": 0.9}')
    record_overrides = {"temperature": 0, "top_k": -1, "top_p": None, "Max Completion Tokens": 3}
    source = write_records(
        tmp_path / "in.jsonl", [{"prompt": "A"}, {"prompt": "B", **record_overrides}]
    )
    run_regenerate(copy, source, tmp_path / "out", top_p=0.5, max_tokens=9)
    assert [(request.sampling, request.max_tokens) for request in scheduler.requests] == [
        (SamplingParams(0.6, 20, 0.5), 9),
        (SamplingParams(0, 0, 0.5), 3),
    ]


def test_resume_names_what_changed_and_accepts_copies(model, scheduler, tmp_path):
    source = write_records(tmp_path / "in.jsonl", [{"prompt": "A"}])
    output_directory = tmp_path / "out"
    expected = run_regenerate(model, source, output_directory)
    changes = {"temperature": 1, "seed": 1, "max_tokens": 5, "max_length": 99, "format": "tokens"}
    changes |= {"records_per_file": 3, "chat_template_kwargs": '{"greeting": 1}'}
    for name, value in changes.items():
        message = get_error_message(model, source, output_directory, **{name: value})
        assert (message.count("\n  --"), f"\n  --{name}: " in message) == (1, True)
    other_model = export_model(tmp_path / "other", jaxmtp.load(model).tokenizer, seed=1)
    assert "\n  --model: " in get_error_message(other_model, source, output_directory)
    copies = shutil.copytree(model, tmp_path / "copy"), shutil.copy(source, tmp_path / "b.jsonl")
    assert run_regenerate(*copies, output_directory) == expected
    write_records(source, [{"prompt": "B"}])
    assert "\n  --input: " in get_error_message(model, source, output_directory)
    assert "is not empty" in get_error_message(model, source, other_model)
    assert "is not a directory" in get_error_message(model, source, source)


@pytest.mark.parametrize(
    ("record", "flags", "expected"),
    [
        ({"body": "x"}, {}, "line 301 has no field"),
        ({"prompt": "x", "temperature": "0,5"}, {}, "line 301: temperature must be a number"),
        ({"prompt": "x", "top_p": 2}, {}, "line 301: top_p must be above 0"),
        ({"prompt": "x", "max_tokens": 0}, {}, "line 301: max_tokens must be an integer from 1"),
        ({"prompt": "x", "top_k": 1.5}, {}, "line 301: top_k must be an integer"),
        ({"input_ids": [1, 999]}, {}, "line 301: Token ids [999]"),
        ({"prompt": "x", "system": "S"}, {"chat_template": "t.jinja"}, "line 301: The chat temp"),
        ({"prompt": "x"}, {"max_length": 9}, "None of the 301 records"),
        ({"prompt": "x"}, {"max_length": 257}, "context length of 256"),
        ({"prompt": "x"}, {"max_tokens": 256}, "It must be at most 255"),
        ({"prompt": "x"}, {"batch_size": 0}, "--batch_size must be"),
        ({"prompt": "x"}, {"temperature": -1}, "--temperature must be"),
    ],
)
def test_regenerate_rejects_invalid_input_before_loading_weights(
    record, flags, expected, model, scheduler, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    guard = "{{ raise_exception('no') if messages[0].role == 'system' }}"
    (tmp_path / "t.jinja").write_text(guard + TOOL_TEMPLATE)
    source = write_records(tmp_path / "in.jsonl", [{"prompt": "a"}] * 300 + [record])
    assert expected in get_error_message(model, source, tmp_path / "out", **flags)
    assert not scheduler.load_count
    assert not (tmp_path / "out").exists()


@pytest.mark.slow
def test_own_tokens_regenerates_every_turn_in_the_fewest_files(model, scheduler, tmp_path):
    source = write_records(tmp_path / "in.jsonl", [{"messages": make_messages("Q", "old", "R")}])
    scheduler.write_reply = lambda *_: "new"
    settings = {"init_from": model, "data.train": source, "data.own_tokens": 128 * 8 + 1}
    scheduler.interrupt_after = 400
    with pytest.raises(Interrupt):
        regenerate_own_tokens(tmp_path, **settings)
    scheduler.interrupt_after = None
    (records,) = regenerate_own_tokens(tmp_path, **settings)
    assert records == [records[0]] * 256
    expected = f"{USER.format('Q')}{HEADER}new<|end|>\n{USER.format('R')}{HEADER}new<|end|>"
    assert decode_ids(records[0]["input_ids"]) == expected
    assert [t for t in records[0]["labels"] if t >= 0] == [
        *get_backend().encode("new").ids,
        END,
    ] * 2
    assert regenerate_own_tokens(tmp_path, **settings) == [records]
    assert scheduler.load_count == 2


def test_decode_reply_equals_incremental_decoding():
    rng = random.Random(0)
    tokenizer = make_tokenizer()
    for _ in range(200):
        ids = get_backend().encode("".join(rng.choices(["a", " ", "é", "語", "<|end|>"], k=8))).ids
        start, stop = sorted(rng.sample(range(1, len(ids) + 1), 2))
        prompt, tokens = ids[:start], ids[start:stop]
        actual = decode_reply(tokenizer, prompt, tokens)
        assert actual == "".join(decode_tokens(tokenizer, tokens, prompt))


def test_docs_script_for_another_engine_writes_trainable_records(tmp_path, monkeypatch):
    def create_completion(model, messages, **_):
        reply = {"role": "assistant", "content": f"new{len(messages)}", "tool_calls": []}
        message = types.SimpleNamespace(model_dump=lambda **_: reply)
        reason = "length" if len(messages) == 3 else "stop"
        return types.SimpleNamespace(
            choices=[types.SimpleNamespace(message=message, finish_reason=reason)]
        )

    chat = types.SimpleNamespace(completions=types.SimpleNamespace(create=create_completion))
    client = types.SimpleNamespace(chat=chat)
    monkeypatch.setitem(sys.modules, "openai", types.SimpleNamespace(OpenAI=lambda **_: client))
    monkeypatch.chdir(tmp_path)
    write_records(tmp_path / "chats.jsonl", [{"messages": make_messages("Q", "old", "R")}])
    exec(*extract_code_blocks(ROOT / "docs/regeneration.md", "py"), {})
    assert format_trained(tmp_path / "served.jsonl") == [
        f"{USER.format('Q')}{HEADER}⟦new1<|end|>⟧\n{USER.format('R')}{HEADER}⟦new3⟧<|end|>\n"
    ]
