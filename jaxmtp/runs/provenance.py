"""The versions of the code that a run was trained with."""

import dataclasses
import importlib.metadata
import json
import shutil
import subprocess
from pathlib import Path

from jaxmtp.config.schema import Config
from jaxmtp.config.user_code import digest_source

_CHECKOUT = Path(__file__).parents[2]


@dataclasses.dataclass(frozen=True)
class Provenance:
    first_step: int = dataclasses.field(compare=False)
    package_version: str
    commit: str  # jaxmtp's. Empty if it was installed from a wheel.
    working_commit: str  # Of the current directory's repository, if it has one.
    jax_version: str
    user_code: dict[str, str]  # For each config field that names code, its file's digest.


def get_provenance(config: Config, first_step: int) -> Provenance:
    distribution = importlib.metadata.distribution("jaxmtp")
    origin = json.loads(distribution.read_text("direct_url.json") or "{}")
    commit = origin.get("vcs_info", {}).get("commit_id", "")
    return Provenance(
        first_step,
        distribution.version,
        _describe_commit(_CHECKOUT) if (_CHECKOUT / ".git").exists() else commit,
        _describe_commit(Path.cwd()),
        importlib.metadata.version("jax"),
        {field: digest_source(reference, field) for field, reference in config.user_code.items()},
    )


def _describe_commit(directory: Path) -> str:
    """HEAD's hash, with "-dirty" if tracked files differ from it. Empty outside a repository."""
    if not shutil.which("git"):
        return ""
    command = ["git", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
    return subprocess.run(command, cwd=directory, capture_output=True, text=True).stdout.strip()
