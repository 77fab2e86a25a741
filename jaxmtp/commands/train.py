"""Train a model, or resume its run."""

import argparse
import dataclasses
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

from jaxmtp.commands import common, hosts
from jaxmtp.commands.startup import configure_jax
from jaxmtp.errors import UserError

if TYPE_CHECKING:
    from jaxmtp.language_model import Model
    from jaxmtp.training.loop import TrainResult


def add_arguments(parser: argparse.ArgumentParser) -> None:
    common.add_config_argument(parser)
    parser.add_argument("--workdir", help="the run's directory (default: runs/CONFIG)")
    hosts.add_host_arguments(parser)


def run_command(arguments: argparse.Namespace) -> common.CommandResult | None:
    config = common.parse_config(arguments)
    configure_jax()
    from jaxmtp.parallel import distributed
    from jaxmtp.training.loop import train
    from jaxmtp.training.preemption import handle_setup_termination

    flags = {field.name: f"--config.data.{field.name}" for field in dataclasses.fields(config.data)}
    with handle_setup_termination(), common.use_flag_names(**flags):
        distributed.initialize_distributed(
            arguments.coordinator, arguments.hosts, arguments.host_index
        )
        with distributed.exit_on_failure():
            result = train(config, arguments.workdir or Path("runs", Path(arguments.config).stem))
            summary = _summarize_run(result, config.sample_prompt)
    return summary if distributed.is_primary_process() else None


def _summarize_run(result: "TrainResult", sample_prompt: str) -> common.CommandResult:
    from jaxmtp.model.freezing import is_trunk_frozen

    rows: list[tuple[str, object]] = [("run", result.workdir), ("steps", result.step)]
    rows += _summarize_heads(result) if is_trunk_frozen(result.config) else _summarize_trunk(result)
    data: dict[str, Any] = {
        "workdir": str(result.workdir),
        "step": result.step,
        **(result.metrics[-1] if result.metrics else {}),
        "validation": result.validation[-1] if result.validation else None,
    }
    if not sample_prompt:
        return common.CommandResult(data, common.format_table(rows))
    try:
        data["sample"] = sample = _generate_sample(result.model, sample_prompt)
    except UserError as error:
        return common.CommandResult(
            data, common.format_table(rows), f"sample_prompt was not continued: {error}"
        )
    rows.append(("tokens per round", f"{sample['tokens_per_round']:.2f} in the sample above"))
    rows.append(("accepted by depth", " ".join(f"{rate:.0%}" for rate in sample["car"])))
    return common.CommandResult(
        data, f"{sample_prompt}{sample['text']}\n\n{common.format_table(rows)}"
    )


def _summarize_trunk(result: "TrainResult") -> Iterator[tuple[str, str]]:
    if result.metrics:
        yield "next-token loss", f"{result.metrics[-1]['ntp_loss']:.3f}"
    if result.validation:
        first = result.validation[0]
        last = result.validation[-1]
        yield "validation loss", f"{last['ntp_loss']:.3f}, from {first['ntp_loss']:.3f}"
        yield "bits per byte", f"{last['bits_per_byte']:.3f}"


def _summarize_heads(result: "TrainResult") -> Iterator[tuple[str, str]]:
    from jaxmtp.training.head_metrics import format_acceptance, format_head_loss

    if result.metrics:
        yield "head loss", format_head_loss(result.metrics[-1])
    if result.validation:
        first = result.validation[0]
        last = result.validation[-1]
        yield "validation head loss", f"{format_head_loss(last)}, from {format_head_loss(first)}"
        yield "acceptance by depth", f"{format_acceptance(last)}, from {format_acceptance(first)}"


def _generate_sample(model: "Model", prompt: str) -> dict[str, Any]:
    """Samples at temperature 1, because a small model's greedy output loops, which inflates
    acceptance.
    """
    from jaxmtp.decoding.generation import generate
    from jaxmtp.decoding.prompts import get_max_new_tokens
    from jaxmtp.evaluation import acceptance

    depth = model.config.draft_depth
    length = get_max_new_tokens(model, prompt, limit=128)
    result = generate(model, [prompt], length, temperature=1.0, draft=depth, stop_tokens=())
    assert result.texts
    rates = acceptance.compute_rates(acceptance.count_trials(result.accepted[0], depth))
    return {"text": result.texts[0], **{name: value.tolist() for name, value in rates.items()}}
