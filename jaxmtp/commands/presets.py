"""List the presets, or print one's config file to copy and edit."""

import argparse
import ast

from jaxmtp.commands import common
from jaxmtp.config.parsing import PRESETS, list_presets
from jaxmtp.errors import require


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("name", nargs="?", help="the preset to print (default: list them all)")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    sources = {name: (PRESETS / f"{name}.py").read_text("utf-8") for name in list_presets()}
    name = arguments.name
    if name is None:
        summaries = {name: _get_summary(source) for name, source in sources.items()}
        hint = "To edit one: jaxmtp presets NAME > my_config.py, then jaxmtp --config=my_config.py"
        return common.CommandResult(summaries, common.format_table(summaries.items()), hint)
    require(name in sources, f"There is no preset {name!r}. The presets: {', '.join(sources)}.")
    return common.CommandResult({"name": name, "source": sources[name]}, sources[name].rstrip())


def _get_summary(source: str) -> str:
    return (ast.get_docstring(ast.parse(source)) or "").partition("\n")[0]
