"""Evaluates drafts on a set of prompts: acceptance, divergence from the trunk, and speed."""

import dataclasses
import functools
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jaxtyping import Array

from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.schema import Objective
from jaxmtp.data.batches import Batch
from jaxmtp.decoding import autotune
from jaxmtp.decoding.decoder import BatchRequest, BatchResult, Decoder
from jaxmtp.decoding.detokenization import decode_tokens
from jaxmtp.decoding.prompts import Prompt, encode_prompts
from jaxmtp.drafters.api import LossOptions
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.drafters.network import run_trunk
from jaxmtp.errors import require
from jaxmtp.evaluation import acceptance
from jaxmtp.evaluation.highlight import get_spans_by_depth
from jaxmtp.language_model import Model
from jaxmtp.model.weights import WeightFormat, convert_params
from jaxmtp.utils import progress
from jaxmtp.utils.integers import round_up_to_power_of_two

_RESAMPLES = 2000


def evaluate_drafts(
    model: Model,
    prompts: Sequence[Prompt],
    max_tokens: int = 64,
    temperature: float = 0.0,
    draft: DraftConfig | int | str | None = None,
    seed: int = 0,
    *,
    top_k: int = 0,
    top_p: float = 1.0,
) -> dict[str, Any]:
    """Decodes each prompt at batch size 1, with and without drafts, and returns the metrics.

    The key `intervals` has each metric's 95% bootstrap interval over the prompts.

    Args:
      model: From `load` or `train`.
      prompts: As for `generate`, as are `max_tokens`, `temperature`, `seed`, `top_k` and `top_p`.
      draft: As for `generate`. The default is a chain of the model's depth.
    """
    require(
        model.config.draft_depth,
        "This model has no MTP heads or block drafter, so it has no drafts to evaluate.",
    )
    sampling = SamplingParams(temperature, top_k, top_p)
    decoder = Decoder(model)
    requests = [
        BatchRequest([ids], [index], max_tokens, sampling, model.stop_tokens, seed)
        for index, ids in enumerate(encode_prompts(model, prompts, max_tokens))
    ]
    profile = autotune.autotune_draft(model, decoder, requests[0]) if draft == "auto" else None
    draft = profile.draft if profile else draft
    draft_config = DraftConfig.parse(model.config.draft_depth if draft is None else draft)
    decoder.check_draft(draft_config)
    minimum = draft_config.depth + 2
    require(
        max_tokens >= minimum,
        f"max_tokens must be at least {minimum} (the depth of draft={draft_config} + 2), "
        f"not {max_tokens}.",
    )
    for warmup_draft in (draft_config, DraftConfig()):  # An executable's first run is slower.
        decoder.run(dataclasses.replace(requests[0], max_tokens=2), warmup_draft)

    rows: list[dict[str, Any]] = []
    outputs = []
    sample = None
    with progress.Progress("Prompt", len(requests)) as bar:
        for request in requests:
            drafted = decoder.run(request, draft_config)
            baseline = decoder.run(request, DraftConfig())
            # `auto` may fall back to autoregressive decoding, which counts for speed but not
            # acceptance.
            timed = decoder.run(request, *profile.select_draft(request)) if profile else drafted
            sample = sample or _format_sample(model, request.prompts[0], drafted)
            row = {
                "trials": acceptance.count_trials(drafted.accepted[0], draft_config.depth),
                "drafted": _get_tokens_and_seconds(timed),
                "plain": _get_tokens_and_seconds(baseline),
            }
            rows.append(row)
            outputs.append(drafted.tokens[0])
            bar.update(len(rows), "")
    # After all decoding, since this converts the weights back to their stored layout.
    for row, request, tokens in zip(rows, requests, outputs, strict=True):
        row |= _measure_divergences(model, request.prompts[0], tokens, draft_config.depth)

    totals = {name: np.array([row[name] for row in rows], float) for name in rows[0]}
    return {
        "prompts": len(rows),
        "tokens": int(totals["drafted"][:, 0].sum()),
        "draft": str(draft_config),
        **_bootstrap_metrics(totals),
        "sample": sample,
    }


def _bootstrap_metrics(by_prompt: dict[str, np.ndarray]) -> dict[str, Any]:
    def compute_metrics(weights: np.ndarray) -> dict[str, np.ndarray]:
        sums = {name: np.tensordot(weights, values, 1) for name, values in by_prompt.items()}
        drafted_rate, baseline = (
            sums[name][..., 0] / sums[name][..., 1] for name in ("drafted", "plain")
        )
        return acceptance.compute_rates(sums["trials"]) | {
            **{name: sums[name] / np.maximum(sums["targets"], 1) for name in ("kl", "tv")},
            "tokens_per_s": drafted_rate,
            "plain_tokens_per_s": baseline,
            "speedup": drafted_rate / baseline,
        }

    count = len(by_prompt["plain"])
    resample_weights = np.random.default_rng(0).multinomial(
        count, np.full(count, 1 / count), _RESAMPLES
    )
    intervals = {
        n: np.percentile(v, [2.5, 97.5], axis=0).T.tolist()
        for n, v in compute_metrics(resample_weights).items()
    }
    estimates = {name: value.tolist() for name, value in compute_metrics(np.ones(count)).items()}
    for depth in np.flatnonzero(by_prompt["trials"][:, 0].sum(0) == 0):
        estimates["ar"][depth] = intervals["ar"][depth] = None
    for depth in np.flatnonzero(by_prompt["targets"].sum(0) == 0):
        for name in ("kl", "tv"):
            estimates[name][depth] = intervals[name][depth] = None
    return estimates | {"intervals": intervals if count > 1 else None}


def _format_sample(
    model: Model, prompt: Sequence[int], result: BatchResult
) -> dict[str, Any] | None:
    if not model.tokenizer:
        return None
    spans = get_spans_by_depth(model.tokenizer, prompt, result.tokens[0], result.accepted[0])
    return {"prompt": "".join(decode_tokens(model.tokenizer, prompt)), "pieces": spans}


def _get_tokens_and_seconds(result: BatchResult) -> np.ndarray:
    return np.array([len(result.tokens[0]), result.prefill_seconds + result.round_seconds])


def _measure_divergences(
    model: Model, prompt: Sequence[int], new_tokens: list[int], depth: int
) -> dict[str, Any]:
    """Each head's KL and TV from the trunk, teacher-forced and summed over the new tokens."""
    if not depth:
        return dict.fromkeys(("kl", "tv", "targets"), np.zeros(0))
    tokens = [*prompt, *new_tokens[:-1]]
    positions = np.arange(max(64, round_up_to_power_of_two(len(tokens))))[None]
    is_new = (len(prompt) - 1 <= positions) & (positions < len(tokens))
    with jax.set_mesh(None):  # A batch of one cannot be sharded.
        inputs = np.resize(tokens, positions.shape)
        batch: Any = Batch(inputs, 0 * inputs, is_new)  # type: ignore[arg-type]
        anchor_count = round_up_to_power_of_two(len(new_tokens))
        return jax.device_get(_sum_divergences(model.replace_depth(depth), batch, anchor_count))


@functools.partial(jax.jit, static_argnums=2)
def _sum_divergences(model: Model, batch: Batch, anchor_count: int) -> dict[str, Array]:
    config = model.config
    drafter = create_drafter(config)
    objective = Objective("ntp", anchors=anchor_count)
    batch = drafter.sample_targets(objective, batch, jax.random.key(0))
    weight_format = WeightFormat.from_config(config)
    weights = convert_params(config, weight_format, model.params)
    trunk = run_trunk(config, weight_format, weights, batch.inputs)
    readout = model.readout[: model.token_count]
    options = LossOptions(objective, agreement=True)
    _, means = drafter.compute_loss(weights, readout, trunk, batch, options)
    targets = drafter.count_targets(batch)[1:]
    return {"kl": means["kl"] * targets, "tv": means["tv"] * targets, "targets": targets}
