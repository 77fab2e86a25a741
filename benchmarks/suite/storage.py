"""Times import, export and checkpointing. The files stay in the OS page cache."""

import itertools
import tempfile
from collections.abc import Iterator

import optax

import jaxmtp
from benchmarks.bench import BenchmarkContext, BenchmarkResult
from jaxmtp.parallel import sharding
from jaxmtp.runs import checkpoints
from jaxmtp.utils import files


def run_benchmarks(context: BenchmarkContext) -> Iterator[BenchmarkResult]:
    directory = context.get_model_directory()
    workdir = files.resolve_path(context.scratch_directory / f"run-{context.size}")
    model = jaxmtp.load(directory, context.dtype)
    steps = itertools.count(1)
    byte_count = optax.tree.size(model.params) * model.readout.dtype.itemsize
    case = f"{byte_count / 1e6:,.0f} MB"
    roofline_seconds = context.estimate_read_seconds(2 * byte_count)  # One read and one write.

    def export_model() -> None:
        with tempfile.TemporaryDirectory() as output_directory:
            jaxmtp.export(model, output_directory)

    def save_checkpoint() -> None:
        with checkpoints.CheckpointWriter(workdir, keep=1) as writer:
            writer.save(next(steps), {"params": model.params})

    def restore_checkpoint() -> object:
        targets = {"params": sharding.add_shardings(model.params)}
        return checkpoints.restore_latest(workdir, targets)[1]

    seconds = context.measure_seconds(lambda: jaxmtp.load(directory, context.dtype))
    yield BenchmarkResult(
        "Import",
        case,
        seconds,
        context.measure_torch_baseline("load", "transformers", directory=directory),
        roofline_seconds,
    )
    baselines = context.measure_torch_baseline("export", "transformers", directory=directory)
    yield BenchmarkResult(
        "Export", case, context.measure_seconds(export_model), baselines, roofline_seconds
    )
    export_process = context.run_cli("export", f"--model={directory}", f"--out={workdir}-exported")
    yield BenchmarkResult("`export`", case, export_process.seconds, {}, roofline_seconds)
    for feature, function in (
        ("Checkpoint, saved", save_checkpoint),
        ("Checkpoint, restored", restore_checkpoint),
    ):
        request = {
            "directory": directory,
            "restores": function is restore_checkpoint,
            "file": context.scratch_directory / "torch.pt",
        }
        yield BenchmarkResult(
            feature,
            case,
            context.measure_seconds(function),
            context.measure_torch_baseline("checkpoint", **request),
            roofline_seconds,
        )
