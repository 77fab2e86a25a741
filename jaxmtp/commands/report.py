"""Compare runs on one HTML page, with confidence intervals over their seeds."""

import argparse

from jaxmtp.commands import common


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("runs", nargs="+", help="workdirs, or directories that hold them")
    parser.add_argument("--out", default="report.html", help="an .html file (default: report.html)")
    parser.add_argument("--baseline", help="the arm to subtract (default: mtp, or the first)")
    parser.add_argument(
        "--assets", metavar="DIR", help="also write the figures and tables as files in DIR"
    )
    parser.add_argument("--formats", help="the file formats for --assets (default: pdf,png,csv)")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    from jaxmtp.experiments.report import report

    data = report(
        arguments.runs,
        arguments.out,
        arguments.baseline,
        assets=arguments.assets,
        formats=arguments.formats,
    )
    rows = ([run["arm"], f"seed {run['seed']}", run["state"]] for run in data["runs"])
    message = f"Wrote {data['out']}"
    if data["assets"]:
        message += f", and {len(data['assets'])} file(s) in {arguments.assets}"
    return common.CommandResult(data, common.format_table(rows), f"{message}.")
