"""Scores the held-out tokens: each depth's loss, its KL and TV to depth 0, and bits per byte.

Each named source also has its own losses, under keys such as `ntp_loss/NAME`.
"""

import functools
import logging
import math
from typing import Any, NamedTuple

import jax
import numpy as np
import optax

from jaxmtp.config.schema import Config
from jaxmtp.data.batches import Batch, BatchLoader
from jaxmtp.errors import require
from jaxmtp.language_model import Params
from jaxmtp.model.freezing import is_trunk_frozen
from jaxmtp.platforms.compiler import get_compiler_options
from jaxmtp.runs.metrics_log import MetricsRecord
from jaxmtp.training.batch_sharding import BatchSharder
from jaxmtp.training.head_metrics import format_acceptance, format_head_loss
from jaxmtp.training.step import (
    TargetCounts,
    count_targets,
    sample_targets,
    summarize_expert_load,
    validation_step,
)

logger = logging.getLogger(__name__)

_SOURCE_METRICS = ("loss", "ntp_loss", "bits_per_byte")


class _ValidationSet(NamedTuple):
    batches: list[Batch]
    target_counts: TargetCounts
    label_byte_count: int


class Validator:
    def __init__(self, config: Config, loader: BatchLoader, batch_sharder: BatchSharder):
        self._config = config
        sample_fn = jax.jit(functools.partial(sample_targets, config))
        count_fn = jax.jit(functools.partial(count_targets, config), out_shardings=jax.P())

        def create_set(batches: list[Batch]) -> _ValidationSet:
            sharded = [
                sample_fn(batch_sharder.shard_global_batch(batch), np.int32(index))
                for index, batch in enumerate(batches)
            ]
            counts = _sum_trees(list(map(count_fn, sharded)))
            return _ValidationSet(sharded, counts, loader.count_label_bytes(batches))

        batches = loader.get_validation_batches() if config.validate_every else []
        if config.validate_every and not batches:
            logger.info("No tokens are held out, so there is no validation.")
        self._pooled = create_set(batches) if batches else None
        self._sources: dict[str, _ValidationSet] = {}
        if self._pooled and len(loader.source_names) == 1:
            self._sources = dict.fromkeys(loader.source_names, self._pooled)
        elif self._pooled:
            for name, source_batches in loader.get_source_batches().items():
                if any(batch.loss_mask.any() for batch in source_batches):
                    self._sources[name] = create_set(source_batches)
                else:
                    logger.info(f"{name} has no held-out targets, so it has no validation loss.")
        if self._pooled and is_trunk_frozen(config):
            require(
                self._pooled.target_counts.targets[1],
                "The held-out data has no target for a draft, so training would change nothing. "
                "A draft needs a reply or a document of at least two tokens.",
            )
        self._step = jax.jit(
            functools.partial(validation_step, config),
            out_shardings=jax.P(),
            compiler_options=get_compiler_options(config.deterministic),
        )

    def is_due(self, step: int) -> bool:
        config = self._config
        return bool(self._pooled) and (step % config.validate_every == 0 or step == config.steps)

    def __call__(self, params: Params, step: int) -> MetricsRecord:
        assert self._pooled
        pooled = self._score_set(self._pooled, params, step)
        record = dict(pooled)
        for name, source in self._sources.items():
            scores = pooled if source is self._pooled else self._score_set(source, params, step)
            record |= {f"{metric}/{name}": scores[metric] for metric in _SOURCE_METRICS}
        logger.info(f"Validation at step {step:,}: {self._format_record(record)}")
        return record

    def _score_set(self, held_out: _ValidationSet, params: Params, step: int) -> MetricsRecord:
        counts = held_out.target_counts
        batch_metrics = [self._step(params, b, counts, np.int32(step)) for b in held_out.batches]
        metrics: dict[str, Any] = summarize_expert_load(_sum_trees(batch_metrics))
        # A depth without targets has no mean. A TV of 0 would read as full acceptance.
        has_targets = counts.targets > 0
        for name in metrics.keys() & {"depth_loss", "divergence", "kl", "tv"}:
            metrics[name] = np.where(has_targets[-len(metrics[name]) :], metrics[name], np.nan)
        record: MetricsRecord = {name: value.tolist() for name, value in metrics.items()}
        bits = record["ntp_loss"] * int(counts.targets[0]) / math.log(2)
        record["bits_per_byte"] = bits / max(1, held_out.label_byte_count)
        return record

    def _format_record(self, record: MetricsRecord) -> str:
        if is_trunk_frozen(self._config):
            primary_metrics = (
                f"head loss {format_head_loss(record)}, acceptance {format_acceptance(record)}"
            )
            names: tuple[str, ...] = ("kl",)
            source_metric = "loss"  # The next-token loss cannot change.
        else:
            primary_metrics = f"{record['bits_per_byte']:.3f} bits/byte"
            names = ("depth_loss", "kl", "tv")
            source_metric = "ntp_loss"
        summaries = (f"{n} {' '.join(f'{x:.3f}' for x in record[n])}" for n in names if n in record)
        source_keys = (f"{source_metric}/{name}" for name in self._sources)
        source_losses = (f"{key} {record[key]:.3f}" for key in source_keys)
        return ", ".join([primary_metrics, *summaries, *source_losses])


def _sum_trees(trees: list[Any]) -> Any:
    return functools.reduce(optax.tree.add, jax.device_get(trees))
