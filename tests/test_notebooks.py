"""Executes each notebook unmodified, with `load_config` patched to return a tiny config."""

import dataclasses
import json
from unittest import mock

import pytest
from IPython.core.inputtransformer2 import TransformerManager

import jaxmtp
from tests.helpers import ROOT, make_random_model, make_run_config, make_tiny_config
from tests.test_finetuning import TOKENIZER, make_conversation

EXPECTED_OUTPUT = {
    "soft_mtp": "soft_mtp: next-token loss",
    "add_heads": "The export has 2 heads.",
    "diagnostics": "looped, then trained: ",
}


@pytest.mark.parametrize(
    "notebook", sorted(ROOT.glob("notebooks/*.ipynb")), ids=lambda path: path.stem
)
@pytest.mark.slow
def test_notebook_runs_and_prints_expected_output(notebook, corpus, tmp_path, monkeypatch, capsys):
    overrides = {"data.train": corpus, "validate_every": 3}
    if notebook.stem == "add_heads":
        trunk = make_random_model(make_tiny_config(depth=0, vocab_size=300, context_length=256))
        jaxmtp.export(trunk.replace(tokenizer=TOKENIZER), tmp_path / "trunk")
        chats = (
            json.dumps({"messages": make_conversation(str(index), "b")}) for index in range(99)
        )
        (tmp_path / "chats.jsonl").write_text("\n".join(chats))
        overrides = {"init_from": tmp_path / "trunk", "freeze": "trunk", "seq_len": 32}
        overrides |= {"data.train": tmp_path / "chats.jsonl", "data.own_tokens": 400}
    tiny_preset = jaxmtp.default_config()
    tiny_preset.update(dataclasses.asdict(make_run_config(overrides)))
    monkeypatch.setattr(jaxmtp, "load_config", lambda _: tiny_preset)
    monkeypatch.setenv("MPLBACKEND", "agg")
    monkeypatch.chdir(tmp_path)

    namespace = {"get_ipython": mock.Mock()}
    for cell in json.loads(notebook.read_text())["cells"]:
        if cell["cell_type"] == "code":
            exec(TransformerManager().transform_cell("".join(cell["source"])), namespace)
    assert EXPECTED_OUTPUT[notebook.stem] in capsys.readouterr().out
    magic_calls = namespace["get_ipython"]().run_line_magic.call_args_list
    assert not any(call.args[0] == "pip" for call in magic_calls)
