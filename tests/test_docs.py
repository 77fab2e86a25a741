"""Tests that the documentation matches the code."""

import dataclasses
import re
import shlex
import shutil

import pytest

import jaxmtp
from jaxmtp.commands.common import parse_config
from jaxmtp.config.schema import Config, flatten_config
from jaxmtp.main import main, parse_arguments
from tests.helpers import ROOT, TINY_RUN, make_run_config

DOC_PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]
CONFIG_OVERRIDES = {"model.mtp.depth": 3, "model.context_length": 128, "validate_every": 6}
# Matching commands require a download or a cluster, so only their flags and config are validated.
PARSE_ONLY_PATTERN = (
    r"(--config=(configs/)?|=runs/)(soft_mtp|add_heads|add_drafter|study_30m)|=MODEL|/gpt2|--hosts"
)


def extract_code_blocks(page, language):
    return re.findall(rf"^```{language}\n(.*?)^```", page.read_text(), re.M | re.S)


def write_example_files(page, directory):
    """Writes each Python block that starts with a file name in a comment."""
    for block in extract_code_blocks(page, "python"):
        if match := re.match(r"# (\w+\.py)\n", block):
            (directory / match[1]).write_text(block)


def extract_commands(page):
    for line in "".join(extract_code_blocks(page, "sh")).replace("\\\n", "").splitlines():
        if match := re.match(r"(?:uv run )?(?:jaxmtp|python -m jaxmtp\.main) (.*)", line):
            command, _, _ = match[1].partition(" > ")
            yield re.sub(r"\[(--\S+)\]", r"\1", command)


@pytest.fixture(scope="module")
def working_directory(corpus, tmp_path_factory):
    """Directory with the files that the docs require, including a tiny run in runs/quickstart."""
    directory = tmp_path_factory.mktemp("home")
    for name in ("corpus", "prompts"):
        (directory / name).mkdir()
    shutil.copy(corpus, directory / "corpus/held_out.jsonl")
    (directory / "prompts/a.jsonl").write_text('{"prompt": "the cat"}\n')
    (directory / "configs").symlink_to(ROOT / "configs")
    jaxmtp.train(
        make_run_config(CONFIG_OVERRIDES | {"data.train": corpus}), directory / "runs/quickstart"
    )
    return directory


@pytest.mark.parametrize("page", DOC_PAGES, ids=lambda page: page.stem)
@pytest.mark.slow
def test_docs_commands_and_examples_run(page, working_directory, corpus, monkeypatch):
    monkeypatch.chdir(working_directory)
    monkeypatch.setenv("JAX_NUM_CPU_DEVICES", "1")  # Inherited by sweep subprocesses.
    monkeypatch.syspath_prepend(working_directory)
    write_example_files(page, working_directory)
    for command in extract_commands(page):
        argv = shlex.split(command, comments=True)
        arguments = parse_arguments(argv)
        if "config" in arguments:
            parse_config(arguments)
        if re.search(PARSE_ONLY_PATTERN, command):
            continue
        if arguments.subcommand in ("train", "sweep"):
            overrides = TINY_RUN | CONFIG_OVERRIDES | {"data.train": corpus} | arguments.settings
            argv += [f"--config.{name}={value}" for name, value in overrides.items()]
        assert main(argv) == 0, command
    exec("\n".join(extract_code_blocks(page, "python")), {"jaxmtp": jaxmtp})


def test_docs_list_exactly_the_config_fields():
    documented_fields = re.findall(
        r"^\| `([a-z0-9_.]+)` \|", (ROOT / "docs/config.md").read_text(), re.M
    )
    assert sorted(documented_fields) == sorted(flatten_config(dataclasses.asdict(Config())))


def test_docs_relative_links_resolve():
    for page in DOC_PAGES:
        for target in re.findall(r"\]\((?!https?:|#)([^)#]+)", page.read_text()):
            assert (page.parent / target).exists(), f"{page.name} links to {target}"
