"""Tests for what a user without a clone depends on."""

import json
import re
import tomllib

import pytest

from jaxmtp.config.parsing import list_presets, resolve_config
from jaxmtp.errors import UserError
from jaxmtp.main import main
from tests.helpers import ROOT


def test_presets_lists_every_preset_and_prints_equivalent_copies(tmp_path, capsys):
    assert main(["presets", "--json"]) == 0
    summaries = json.loads(capsys.readouterr().out)
    assert list(summaries) == list_presets()
    for name, summary in summaries.items():
        assert summary.endswith(".")
        assert main(["presets", name]) == 0
        (tmp_path / "copy.py").write_text(capsys.readouterr().out)
        assert resolve_config(tmp_path / "copy.py") == resolve_config(name)


def test_presets_rejects_an_unknown_name(capsys):
    assert main(["presets", "absent"]) == 1
    assert re.search("no preset 'absent'.*quickstart", capsys.readouterr().err)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("zzz", "the config are seed, .*model, "),
        ("zzz.zzz", "the config are seed, "),
        ("model.mtp." + "z" * 30, "model.mtp are depth, "),
    ],
)
def test_unknown_field_without_a_close_match_lists_its_section(name, expected):
    with pytest.raises(UserError, match=f"The fields of {expected}"):
        resolve_config("quickstart", {name: "1"})


def test_install_hints_name_the_requirements_of_the_extras():
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    source = "".join(path.read_text() for path in (ROOT / "jaxmtp").rglob("*.py"))
    hints = set(re.findall(r"pip install '?([^'\" ]+)", source))
    assert hints == {name for names in project["optional-dependencies"].values() for name in names}
