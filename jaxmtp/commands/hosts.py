"""Flags that divide a command's work among hosts."""

import argparse
import re


def add_host_arguments(parser: argparse.ArgumentParser) -> None:
    group = parser.add_argument_group("several hosts, other than on Cloud TPUs or under Slurm")
    group.add_argument("--coordinator", metavar="HOST:PORT", help="an address of the first host")
    group.add_argument("--hosts", type=int, help="the number of hosts")
    group.add_argument("--host_index", type=int, help="this host's index, from 0")


def parse_shard(text: str) -> tuple[int, int]:
    match = re.fullmatch(r"(\d+)/(\d{1,5})", text)
    if not match or int(match[1]) >= int(match[2]):
        raise argparse.ArgumentTypeError("expected INDEX/COUNT, such as 0/8 to 7/8")
    return int(match[1]), int(match[2])
