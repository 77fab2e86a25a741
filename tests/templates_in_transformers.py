"""Compares jaxmtp's chat text and loss masks with transformers', for real chat templates.

    python -m tests.templates_in_transformers --python=PYTHON_WITH_TRANSFORMERS PATH...

A path is a .jinja file or a directory of them, such as `trl/chat_templates` in the TRL package or
`models/templates` in llama.cpp. The text must equal `apply_chat_template`'s. The mask must equal
its assistant mask if the template has generation tags. For NAME.jinja without tags, the reference
is NAME_training.jinja, where that exists and renders the same text. Whitespace at either end of a
reply is ignored then, and other differences are listed but pass, because they are TRL's choices.
Without tags, all of the assistant's words must be trained. No other words may ever be.
"""

import argparse
import collections
import datetime
import itertools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

_NAMED_TOKENS = {"bos_token": "<|bos|>", "eos_token": "<|eos|>"}
_SPECIAL_TOKEN = re.compile(
    r"<\|[^\s<>'\"]+\|?>|<[\w:]+\|>|<｜[^｜]+｜>|</?s>|<\w+_of_\w+>|\[/?[A-Z_]{4,}\]|<SPECIAL_\d+>"
    r"|<seed:[be]os>"
)
_TOOL = {
    "type": "function",
    "function": {
        "name": "get_tide",
        "description": "Returns the tide.",
        "parameters": {
            "type": "object",
            "properties": {"port": {"type": "string", "description": "A port."}},
            "required": ["port"],
        },
    },
}
_CALL = {
    "id": "call12345",
    "type": "function",
    "function": {"name": "get_tide", "arguments": {"port": "Reply9"}},
}


def make_message(role, content, **fields):
    return {"role": role, "content": content, **fields}


_TWO_TURNS = [
    make_message("user", "Prompt1 é"),
    make_message("assistant", "Reply1 ü"),
    make_message("user", "Prompt2"),
    make_message("assistant", "Reply2"),
]
RECORDS = {
    "one turn": {"messages": _TWO_TURNS[:2]},
    "system": {"messages": [make_message("system", "Prompt0"), *_TWO_TURNS]},
    "empty reply": {"messages": [_TWO_TURNS[0], make_message("assistant", ""), *_TWO_TURNS[2:]]},
    "reasoning": {
        "messages": [
            m | {"reasoning_content": f"Reply{i}5"} if i % 2 else m
            for i, m in enumerate(_TWO_TURNS)
        ]
    },
    "no thinking": {"messages": _TWO_TURNS, "chat_template_kwargs": {"enable_thinking": False}},
    "tools": {
        "tools": [_TOOL],
        "messages": [
            _TWO_TURNS[0],
            make_message("assistant", "", tool_calls=[_CALL]),
            make_message("tool", "Prompt3", name="get_tide", tool_call_id="call12345"),
            *_TWO_TURNS[1:],
        ],
    },
}


def render_with_transformers(jobs_file):
    """Runs in the other interpreter. Prints the text and the trained runs of every job."""
    import transformers

    transformers.logging.set_verbosity_error()
    results = {}
    for path, job in json.loads(Path(jobs_file).read_text()).items():
        tokenizer = transformers.PreTrainedTokenizerFast(
            tokenizer_file=job["tokenizer"], chat_template=job["template"], **_NAMED_TOKENS
        )
        results[path] = {}
        for name, record in RECORDS.items():
            try:
                encoded = tokenizer.apply_chat_template(
                    record["messages"],
                    record.get("tools"),
                    return_dict=True,
                    return_assistant_tokens_mask=job["has_tags"],
                    **record.get("chat_template_kwargs", {}),
                )
            except Exception:
                continue
            ids = encoded["input_ids"]
            mask = encoded["assistant_masks"] if job["has_tags"] else None
            results[path][name] = decode_runs(tokenizer.backend_tokenizer, ids, mask)
    print(json.dumps(results))


def decode_runs(backend, ids, mask):
    def decode(tokens):
        return backend.decode(list(tokens), skip_special_tokens=False)

    if mask is None:
        return decode(ids), None
    groups = itertools.groupby(zip(ids, mask, strict=True), lambda pair: pair[1])
    return decode(ids), [decode(t for t, _ in run) for is_trained, run in groups if is_trained]


def create_backend(template):
    """A byte-level tokenizer in which whatever looks like a control token is special."""
    import tokenizers

    from jaxmtp.data.tokenizer import Tokenizer

    backend = tokenizers.Tokenizer.from_str(Tokenizer.train([""], 257).definition)
    backend.add_special_tokens(sorted({*_NAMED_TOKENS.values(), *_SPECIAL_TOKEN.findall(template)}))
    return backend


def compare_record(template, record, reference, tagged_reference):
    """Returns the outcome's name, and the details of a disagreement."""
    from jaxmtp import UserError
    from jaxmtp.data.conversations import parse_conversation
    from jaxmtp.data.tokenizer import Tokenizer

    backend = create_backend(template)
    chat = Tokenizer(backend.to_str(), {"chat_template": template, **_NAMED_TOKENS}).chat
    try:
        (encoded,) = chat.encode_conversations([parse_conversation(record["messages"], record, "")])
    except UserError as error:
        is_expected_error = not reference or any(
            word not in reference[0] for word in re.findall(r"Reply\d\b", json.dumps(record))
        )
        return ("rejected", "") if is_expected_error else ("WRONG rejection", str(error))
    text, runs = decode_runs(backend, encoded.ids, encoded.is_target)
    trained = "".join(runs)
    has_tags = reference and reference[1] is not None
    if "Prompt" in trained or (not has_tags and text.count("Reply") != trained.count("Reply")):
        return "WRONG words", runs
    if not reference or ("Reply9" in text and "Reply9" not in reference[0]):
        return "adapted", ""  # transformers fails, or drops the tool call.
    if text != reference[0]:
        return "WRONG text", (text, reference[0])
    if has_tags:
        return ("same mask", "") if runs == reference[1] else ("WRONG mask", (runs, reference[1]))
    if not tagged_reference or tagged_reference[0] != text or tagged_reference[1] is None:
        return "same text", ""
    stripped = [[run.strip() for run in side] for side in (runs, tagged_reference[1])]
    return ("same mask", "") if stripped[0] == stripped[1] else ("other mask", stripped)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("paths", nargs="+", type=Path)
    parser.add_argument("--python", required=True)
    flags = parser.parse_args()
    path_groups = (
        sorted(path.glob("*.jinja")) if path.is_dir() else [path] for path in flags.paths
    )
    # jaxmtp gives templates a fixed date when it prepares training data.
    date = re.compile(r"""strftime_now\((["'])(.*?)\1\)""")
    templates = {
        str(path): date.sub(
            lambda m: repr(datetime.date(2025, 1, 1).strftime(m[2])), path.read_text()
        )
        for path in itertools.chain(*path_groups)
    }
    with tempfile.TemporaryDirectory() as directory:
        jobs = {}
        for index, (path, template) in enumerate(templates.items()):
            create_backend(template).save(file := f"{directory}/{index}.json")
            has_tags = bool(
                re.search(r"\{%-?\s*endgeneration", re.sub(r"(?s)\{#.*?#\}", "", template))
            )
            jobs[path] = {"tokenizer": file, "template": template, "has_tags": has_tags}
        Path(directory, "jobs.json").write_text(json.dumps(jobs))
        command = [flags.python, __file__, "--worker", f"{directory}/jobs.json"]
        references = json.loads(subprocess.run(command, stdout=subprocess.PIPE, check=True).stdout)

    counts = collections.Counter()
    for (path, template), (name, record) in itertools.product(templates.items(), RECORDS.items()):
        tagged = references.get(path.replace(".jinja", "_training.jinja"), {}).get(name)
        outcome, details = compare_record(template, record, references[path].get(name), tagged)
        counts[outcome] += 1
        if details:
            print(f"{Path(path).stem}, {name}: {outcome}: {details}")
    print(f"{len(templates)} templates, {len(RECORDS)} conversations each: {dict(counts)}")
    return any(outcome.startswith("WRONG") for outcome in counts)


if __name__ == "__main__":
    sys.exit(render_with_transformers(sys.argv[2]) if sys.argv[1:2] == ["--worker"] else main())
