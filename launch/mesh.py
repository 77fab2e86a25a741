"""Print the mesh flags that `jaxmtp plan` proposes for a job, unless its config sets a mesh."""

import argparse
import os
import sys
from collections.abc import Sequence

from jaxmtp.commands import plan
from jaxmtp.config.parsing import resolve_config
from jaxmtp.config.schema import MeshConfig
from jaxmtp.errors import UserError
from jaxmtp.main import parse_arguments
from launch import shell


def propose_mesh_flags(trainer_arguments: Sequence[str], device: str, dry_run: bool) -> list[str]:
    """Returns the mesh flags for `trainer_arguments`. `device` is as in `jaxmtp plan --device`."""
    arguments = parse_arguments(trainer_arguments)
    if arguments.subcommand != "train":
        return []
    config = resolve_config(arguments.config, arguments.settings)
    if config.mesh != MeshConfig() or any(name.startswith("mesh.") for name in arguments.settings):
        return []
    for name in ("init_from", "init_drafter"):
        if dry_run and (path := getattr(config, name)) and not os.path.isdir(path):
            shell.log_message(
                f"--dry-run does not read {name}={path}, so it omits the mesh flags that a launch "
                "would add."
            )
            return []
    override_flags = [f"--config.{name}={value}" for name, value in arguments.settings.items()]
    command = ["plan", f"--config={arguments.config}", f"--device={device}", *override_flags]
    try:
        result = plan.run_command(parse_arguments(command)).data
    except (UserError, OSError) as error:
        raise UserError(
            f"Cannot propose a mesh for --device={device}: {error}\n"
            "To launch without a proposal, set a mesh, such as --config.mesh.fsdp=-1."
        ) from error
    # fsdp defaults to -1, so it is needed even when it is 1.
    axis_sizes = {axis: size for axis, size in result["mesh"].items() if size > 1 or axis == "fsdp"}
    flags = [f"--config.mesh.{axis}={size}" for axis, size in axis_sizes.items()]
    shell.log_message(
        f"Using the mesh that `jaxmtp plan --device={device}` proposes: {' '.join(flags)}"
    )
    if not result["fits"]:
        shell.log_message(
            f"WARNING: no mesh fits in the memory of {device}, according to the trainer's memory "
            "estimate. Use more devices, or set model.remat=full."
        )
    return flags


def disable_accelerators() -> None:
    """Restricts JAX to the CPU, so planning locks no local device. Call before importing JAX."""
    os.environ["JAX_PLATFORMS"] = "cpu"


def main(argv: Sequence[str] | None = None) -> int:
    """The entry point of slurm.sh."""
    parser = argparse.ArgumentParser("python -m launch.mesh", description=__doc__)
    parser.add_argument("--device", required=True, help="as in jaxmtp plan, such as 4xh100-8")
    parser.add_argument("--dry-run", action="store_true", help="do not read a remote init_from")
    parser.add_argument("trainer", nargs="+", help="after --, the arguments of jaxmtp.main")
    arguments = parser.parse_args(argv)
    try:
        print(*propose_mesh_flags(arguments.trainer, arguments.device, arguments.dry_run))
    except UserError as error:
        shell.log_message(str(error))
        return 1
    return 0


if __name__ == "__main__":
    disable_accelerators()
    sys.exit(main())
