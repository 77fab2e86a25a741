"""Print a run's parameters, FLOPs, memory and estimated time, without allocating anything."""

import argparse
import dataclasses
from typing import TYPE_CHECKING, Any

from jaxmtp.commands import common
from jaxmtp.config.schema import Config, MeshConfig
from jaxmtp.errors import UserError, require
from jaxmtp.utils import files

if TYPE_CHECKING:
    from jaxmtp.platforms.hardware import Devices


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_argument(parser)
    parser.add_argument(
        "--device",
        help="chips to propose a mesh for, such as h100 or v6e-64 (default: this machine's)",
    )
    parser.add_argument(
        "--compile",
        action="store_true",
        help="compile the step and print its memory; an NVIDIA --device need not be attached",
    )
    parser.add_argument("--hlo", metavar="FILE", help="with --compile, write the optimized HLO")


def run_command(arguments: argparse.Namespace) -> common.CommandResult:
    config = common.parse_config(arguments)
    require(arguments.compile or not arguments.hlo, "--hlo needs --compile.")
    if arguments.hlo:
        hlo_file = files.resolve_path(arguments.hlo)
        is_usable = hlo_file.parent.is_dir() and not hlo_file.is_dir()
        require(is_usable, f"--hlo must name a file in an existing directory, not {hlo_file}.")
    from jaxmtp.planning import planner, regeneration_costs
    from jaxmtp.platforms import hardware
    from jaxmtp.training.initialization import resolve_init_from
    from jaxmtp.training.user_code_checks import check_user_code

    devices = (
        hardware.parse_device_spec(arguments.device)
        if arguments.device
        else hardware.get_attached_devices()
    )
    config, _ = resolve_init_from(config)
    check_user_code(config)
    should_propose_mesh = arguments.device and config.mesh == MeshConfig()
    plan = (planner.propose_mesh if should_propose_mesh else planner.plan_run)(config, devices)
    memory = dataclasses.asdict(plan.memory)
    step_seconds = plan.estimate_step_seconds(config, devices)
    data: dict[str, Any] = {
        "parameters": plan.parameters,
        "trunk_parameters": plan.trunk_parameters,
        "flops_per_token": plan.flops_per_token,
        "tokens": config.steps * config.tokens_per_step,
        "device": devices.chip.kind,
        "devices": devices.count,
        "mesh": plan.mesh,
        "accumulate": plan.accumulate,
        "bytes_per_device": plan.memory.total,
        "bytes": memory,
        "fits": plan.fits,
        "bytes_sent_per_step": plan.collective_bytes,
        "seconds": config.steps * step_seconds,
    }
    flags = [f"--config.mesh.{a}={n}" for a, n in plan.mesh.items() if n > 1 or a == "fsdp"]
    fit_phrase = "fits in" if plan.fits else "does not fit in"
    format_gib = hardware.format_gib
    microbatch_size = config.batch_size // plan.accumulate
    rows = [
        ("parameters", f"{plan.parameters:,} ({plan.trunk_parameters:,} without heads)"),
        ("FLOPs per token", f"{plan.flops_per_token:.4g}"),
        ("tokens", f"{data['tokens']:,}"),
        ("devices", devices),
        ("mesh", " ".join(flags)),
        ("micro-batches per step", f"{plan.accumulate}, of {microbatch_size} sequences each"),
        (
            "memory per device",
            f"about {format_gib(plan.memory.total)}, which {fit_phrase} "
            f"{format_gib(devices.chip.memory)}",
        ),
        *(
            (f"  {part.replace('_', ' ')}", format_gib(size))
            for part, size in memory.items()
            if size
        ),
        *(
            (f"sent along {a}", f"{format_gib(size)} per device and step")
            for a, size in plan.collective_bytes.items()
            if size
        ),
        ("time", _format_duration(data["seconds"])),
    ]
    if arguments.compile:
        from jaxmtp.training import compilation

        compiled = compilation.compile_plan(config, plan, devices if arguments.device else None)
        data["compiled_bytes_per_device"] = peak_bytes = compilation.get_peak_bytes(compiled)
        data["compiled_fits"] = fits = peak_bytes <= devices.chip.memory
        rows.append(
            (
                "compiled memory",
                f"{format_gib(peak_bytes)}, which {'fits' if fits else 'does not fit'}",
            )
        )
        if arguments.hlo:
            files.write_atomically(hlo_file, compiled.as_text() or "")
    assumptions = (
        f"These are estimates. They assume {planner.ASSUMED_MFU:.0%} of "
        f"{devices.get_peak_flops() / devices.count / 1e12:.3g} TFLOP/s per device, and that "
        f"collectives run at {devices.get_link_rate() / 1e9:.0f} GB/s with no overlap."
    )
    if config.data.own_tokens:
        data["regeneration"], regeneration_rows = _describe_regeneration(config, devices)
        data["fits"] &= data["regeneration"]["fits"]
        data["seconds"] += data["regeneration"].get("seconds", 0)
        rows += regeneration_rows
        if data["regeneration"]["fits"]:
            rows.append(("total time", _format_duration(data["seconds"])))
            assumptions += (
                " Regeneration reads memory at up to "
                f"{regeneration_costs.ASSUMED_BANDWIDTH_UTILIZATION:.0%} of its bandwidth, and "
                "frees it before training."
            )
    return common.CommandResult(
        data | {"assumptions": assumptions}, f"{common.format_table(rows)}\n{assumptions}"
    )


def _describe_regeneration(
    config: Config, devices: "Devices"
) -> tuple[dict[str, Any], list[tuple[str, object]]]:
    from jaxmtp.planning.regeneration_costs import plan_regeneration
    from jaxmtp.platforms.hardware import format_gib

    try:
        plan = plan_regeneration(config, devices)
    except UserError as error:
        return {"fits": False, "error": str(error)}, [("regeneration", f"does not fit. {error}")]
    return {"fits": True, **dataclasses.asdict(plan)}, [
        ("regeneration", f"{plan.tokens:,} tokens, {plan.flops:.3g} FLOPs"),
        ("  replicas", f"{plan.replicas}, on {plan.tensor} device(s) each"),
        ("  slots per replica", f"{plan.slots}, of {plan.max_length:,} tokens each"),
        (
            "  memory per device",
            f"about {format_gib(plan.bytes_per_device)}, with "
            f"{format_gib(plan.weight_bytes_per_device)} of weights",
        ),
        ("  time", _format_duration(plan.seconds)),
    ]


def _format_duration(seconds: float) -> str:
    import humanize

    return f"about {humanize.precisedelta(seconds, 'minutes', format='%0.0f')}"
