"""`diagnose`: the Soft-MTP and MTP-D papers' diagnostics for a model and a corpus."""

import dataclasses
import functools
import logging
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxmtp.config.option_names import get_option_name, use_option_names
from jaxmtp.config.schema import Config, DataConfig, Objective
from jaxmtp.data import sources
from jaxmtp.data.batches import Batch, BatchLoader
from jaxmtp.data.corpus import has_remote_source, open_corpus, open_token_stores
from jaxmtp.data.evaluation_settings import resolve_data_settings
from jaxmtp.diagnostics import gradients as gradient_analysis
from jaxmtp.diagnostics.moments import Moments, RunningSums, safe_divide
from jaxmtp.errors import require, require_integer
from jaxmtp.language_model import Model
from jaxmtp.ops.linear_loss.api import FusedLinearLoss, LogitsChunk, PerTokenLosses
from jaxmtp.ops.linear_loss.vocabulary_axis import VocabularyAxis
from jaxmtp.platforms import cpu
from jaxmtp.utils import progress

logger = logging.getLogger(__name__)

_MTP_D_FRACTION = 10_000 / 122_880  # MTP-D's top N, relative to its vocabulary.


def diagnose(
    model: Model,
    data: sources.Patterns,
    batches: int = 256,
    batch_size: int = 4,
    seq_len: int | None = None,
    *,
    gradients: bool = True,
    step: float = 0.01,
    top_n: Sequence[int] = (),
    text_field: str = "",
    prompt_field: str = "",
    completion_field: str = "",
    prompt_template: str = "",
    seed: int = 0,
) -> dict[str, Any]:
    """Measures the gradient decomposition, step probe, readout rank and teacher coverage.

    Args:
      model: From `load` or `train`.
      data: Files, globs or token stores, as in `data.train`.
      batches: The number of batches, sampled without replacement. Memory use is independent of it.
      batch_size: Sequences per batch. The SNR is that of one batch.
      seq_len: By default the model's context length, up to 2,048.
      gradients: If False, measures only the rank and the coverage, which need no MTP heads.
      step: The probe's step size, relative to the norm of the trunk's hidden states.
      top_n: The values of N for the coverage. By default, powers of ten and MTP-D's 8%.
      text_field: The field of a record to read. It overrides the run's config field, as
        `prompt_field`, `completion_field` and `prompt_template` do.
      seed: Determines the batches.
    """
    require(
        model.config.mtp.depth or not gradients,
        "This model has no MTP heads, so it has no MTP gradient to decompose. Pass --no_gradients "
        "to measure only the rank and coverage.",
    )
    require_integer("batches", batches, minimum=2)
    require(0 < step < math.inf, f"step must be positive and finite, not {step}.")
    vocab_size = model.config.vocab_size
    default_top_n = [10**p for p in range(5) if 10**p < vocab_size] + [
        math.ceil(_MTP_D_FRACTION * vocab_size)
    ]
    top_n = tuple(sorted(set(top_n or default_top_n)))
    require(
        top_n[0] >= 1 and top_n[-1] <= vocab_size,
        f"top_n must be from 1 to {vocab_size:,}, not {top_n}.",
    )

    seq_len = model.resolve_seq_len(seq_len)
    require(
        seq_len > model.config.mtp.depth,
        f"seq_len must exceed the model's MTP depth, not {seq_len}.",
    )
    config = Config(seed, batches, batch_size, seq_len, objective=Objective("ntp"))
    overrides = {
        "text_field": text_field,
        "prompt_field": prompt_field,
        "completion_field": completion_field,
        "prompt_template": prompt_template,
    }
    with use_option_names({"data.train": "data"} | {f"data.{name}": name for name in overrides}):
        batch_count, sampled_batches = _sample_batches(
            model, config, _resolve_corpus(model, sources.normalize_patterns(data), overrides)
        )
    measured_model = model.replace_depth(model.config.mtp.depth if gradients else 0)
    with (
        jax.set_mesh(None),  # The parameters' shardings determine the partitioning.
        # On accelerators, the default f32 matmul's rounding error exceeds the probe's effect.
        jax.default_matmul_precision("highest" if model.readout.dtype == jnp.float32 else None),
        cpu.disable_malloc_trim(),
        progress.Progress("Batch", batch_count) as bar,
    ):
        totals: Any = None
        for completed_count, batch in enumerate(sampled_batches, 1):
            sums = _measure_batch(measured_model, batch, step, top_n)
            totals = jax.block_until_ready(sums if totals is None else _add_trees(totals, sums))
            bar.update(completed_count, "")
        result = {
            "batches": batch_count,
            "batch_size": batch_size,
            "seq_len": seq_len,
            "effective_rank": compute_effective_rank(model),
            "width": model.config.width,
            "coverage": {
                str(n): float(mass / totals["targets"])
                for n, mass in zip(top_n, totals["coverage"], strict=True)
            },
        }
        if gradients:
            result |= _compute_gradient_metrics(
                totals["gradients"].compute_moments(), totals["probe"], batch_count
            )
    return result


def compute_effective_rank(model: Model) -> float:
    """exp(entropy of the singular values, scaled to sum to 1) of W · diag(final norm scale)."""
    norm_scale = model.params["final_norm"]["scale"].astype(jnp.float32)
    matrix = model.readout[: model.token_count] * norm_scale
    gram = np.asarray(jnp.matmul(matrix.T, matrix, precision="highest"), np.float64)
    singular_values = np.sqrt(np.linalg.eigvalsh(gram).clip(0))
    fractions = singular_values[singular_values > 0] / singular_values.sum()
    return float(np.exp(-np.sum(fractions * np.log(fractions))))


def _resolve_corpus(
    model: Model, patterns: tuple[str, ...], overrides: dict[str, str]
) -> DataConfig:
    text_patterns = [pattern for pattern in patterns if not open_token_stores(pattern)]
    source_files = sources.find_files(text_patterns, get_option_name("data.train"))
    data = (
        resolve_data_settings(model.data_config, source_files[0], overrides)
        if source_files
        else DataConfig()
    )
    return dataclasses.replace(data, train=patterns)


def _sample_batches(model: Model, config: Config, data: DataConfig) -> tuple[int, Iterable[Batch]]:
    token_count = config.steps * config.tokens_per_step + 1
    data = dataclasses.replace(
        data, holdout=0, max_tokens=token_count if has_remote_source(data) else 0
    )
    corpus = open_corpus(data, model.config.vocab_size, model.require_tokenizer())
    config = dataclasses.replace(config, data=data)
    sequence_count = BatchLoader(corpus, dataclasses.replace(config, batch_size=1)).sequence_count
    # A repeated batch would inflate the signal estimate.
    batch_count = min(config.steps, sequence_count // config.batch_size)
    require(
        batch_count >= 2,
        f"--data has {sequence_count} sequences of {config.seq_len} tokens, but 2 batches require "
        f"{2 * config.batch_size}. Add data, or lower --seq_len or --batch_size.",
    )
    if batch_count < config.steps:
        logger.info(f"--data contains only {batch_count} batches.")
    return batch_count, BatchLoader(
        corpus, dataclasses.replace(config, steps=batch_count)
    ).iterate_training()


@functools.partial(jax.jit, static_argnums=(2, 3))
def _measure_batch(
    model: Model, batch: Batch, step: float, top_n: tuple[int, ...]
) -> dict[str, Any]:
    def compute_top_n_mass(chunk: LogitsChunk, vocab_axis: VocabularyAxis) -> PerTokenLosses:
        logits = chunk.logits[0]
        log_probs = chunk.logits[0] - chunk.log_normalizer.T
        top_n_probs = (jnp.exp(log_probs + vocab_axis.get_top_n_bias(logits, n)) for n in top_n)
        return {"mass": jnp.stack([vocab_axis.sum(probs) for probs in top_n_probs])}

    sums: dict[str, Any] = {"targets": batch.loss_mask.sum(dtype=jnp.float32)}
    if model.config.mtp.depth:
        components = gradient_analysis.decompose_gradient(model, batch)
        loss_deltas = gradient_analysis.run_step_probe(model, batch, components, step)
        sums |= {
            "gradients": RunningSums.from_gradients(components.param_grads),
            "probe": jnp.stack([loss_deltas, loss_deltas**2]),
        }
        teacher = components.teacher
    else:
        teacher = model(batch.inputs, batch.segment_ids)
    _, terms = FusedLinearLoss(compute_top_n_mass, jnp.float32)(
        teacher, model.readout, batch.labels, {}
    )
    return sums | {"coverage": (terms["mass"] * batch.loss_mask).sum((1, 2))}


_add_trees = jax.jit(optax.tree.add, donate_argnums=0)


def _compute_gradient_metrics(
    moments: Moments, probe: Float[Array, "2 2 K+1"], batch_count: int
) -> dict[str, Any]:
    mean, mean_square = np.asarray(probe, np.float64) / batch_count
    stderr = np.sqrt((mean_square - mean**2).clip(0) / (batch_count - 1))
    coefficients = gradient_analysis.get_component_coefficients(mean.shape[1] - 1)
    next_token = np.eye(len(moments.mean_gram))[0]

    def get_depth_metrics(k: int) -> dict[str, Any]:
        components = {name: row[k] for name, row in coefficients.items()}
        mtp_gradient = components["kl"] + components["res"]
        norm_sum = sum(map(moments.compute_norm, components.values()))
        return {
            name: {
                "snr": moments.compute_snr(row),
                "norm_share": safe_divide(moments.compute_norm(row), norm_sum),
                "projection_share": moments.compute_projection(row, mtp_gradient),
                "cosine": moments.compute_cosine(row, next_token),
                "cosine_of_means": moments.compute_cosine(row, next_token, of_means=True),
                "probe": float(mean[index, k]),
                "probe_stderr": float(stderr[index, k]),
            }
            for index, (name, row) in enumerate(components.items())
        }

    overall, *by_depth = map(get_depth_metrics, range(mean.shape[1]))
    return {
        "next_token_snr": moments.compute_snr(next_token),
        "overall": overall,
        "by_depth": by_depth,
    }
