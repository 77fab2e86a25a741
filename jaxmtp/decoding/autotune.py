"""`draft="auto"`: times the drafter's candidate shapes on the device, and selects the fastest."""

import dataclasses
import functools
import logging

import jax
import numpy as np

from jaxmtp.config.decoding import DraftConfig
from jaxmtp.decoding.decoder import BatchRequest, BatchResult, Decoder
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.language_model import Model
from jaxmtp.utils.autotune_cache import get_or_measure

logger = logging.getLogger(__name__)

_DRAFT_VOCABULARY = 8192
_TRIAL_TOKENS = 96
_TIMED_PAIRS = 5
_TIMED_TOKENS = 12
_MIN_MEAN_ACCEPTED = 0.05  # Below this, no other shape can be faster.
_MIN_SPEEDUP = 1.05  # The speedup must exceed the timing noise.


@dataclasses.dataclass(frozen=True)
class DraftProfile:
    """A draft shape and its measured costs, in baseline decode steps."""

    draft: str = "0"
    round_cost: float = 1.0
    token_cost: float = 1.0
    prompt_token_cost: float = 0.0  # The cost of the drafter's prefill.

    def select_draft(self, batch_request: BatchRequest) -> tuple[DraftConfig, float | None]:
        """Returns the draft and its round cost, or no draft if drafter prefill would cancel the
        gain.
        """
        saved_steps = sum(limit - 1 for limit in batch_request.limits) * (1 - self.token_cost)
        is_faster = saved_steps > self.prompt_token_cost * sum(map(len, batch_request.prompts))
        return (
            (DraftConfig.parse(self.draft), self.round_cost) if is_faster else (DraftConfig(), None)
        )


def autotune_draft(model: Model, decoder: Decoder, batch_request: BatchRequest) -> DraftProfile:
    """The best draft for this model, device, batch size and sampling, cached on disk."""
    if not model.config.draft_depth:
        return DraftProfile()
    cache_key = (
        jax.local_devices()[0].device_kind,
        jax.__version__,
        repr(_list_candidates(model)),
        decoder.fingerprint,
        batch_request.slot_count,
        round(2 * batch_request.sampling.temperature),
        batch_request.sampling.is_greedy,
    )
    measure = functools.partial(_benchmark_drafts, model, decoder, batch_request)
    return get_or_measure("drafts", cache_key, DraftProfile, measure)


def _benchmark_drafts(model: Model, decoder: Decoder, batch_request: BatchRequest) -> DraftProfile:
    logger.info("Timing drafts for this model and device. The result is cached.")
    trial_length = min(_TRIAL_TOKENS, (model.config.context_length or 2 * _TRIAL_TOKENS) // 2)
    if trial_length < 2:
        return DraftProfile()
    slot_count = batch_request.slot_count
    prompts = [prompt[-trial_length:] for prompt in batch_request.prompts[:slot_count]]
    # The same count, so that the compiled programs are shared.
    unreachable_stop_tokens = [-1] * len(batch_request.stop_tokens)
    trial = BatchRequest(
        prompts,
        batch_request.request_ids[:slot_count],
        trial_length,
        batch_request.sampling,
        unreachable_stop_tokens,
        batch_size=slot_count,
    )

    best = DraftProfile()
    for series in _list_candidates(model):
        # Each candidate needs a compilation, so a series ends after two that are no faster.
        slower_count = 0
        for draft in series:
            profile, mean_accepted = _profile_draft(decoder, trial, draft)
            if profile.token_cost < min(best.token_cost, 1 / _MIN_SPEEDUP):
                best = profile
                slower_count = 0
            elif mean_accepted < _MIN_MEAN_ACCEPTED:
                return best
            elif (slower_count := slower_count + 1) == 2:
                break
    return best


def _profile_draft(
    decoder: Decoder, trial: BatchRequest, draft: DraftConfig
) -> tuple[DraftProfile, float]:
    """Also returns the mean number of accepted drafts per round."""
    result = decoder.run(trial, draft)
    round_cost, prefill_cost = _measure_costs(decoder, trial, draft)
    profile = DraftProfile(
        str(draft),
        round_cost,
        token_cost=round_cost * _count_rounds(result) / (trial.limits[0] - 1),
        prompt_token_cost=max(0, prefill_cost) / np.mean(list(map(len, trial.prompts))).item(),
    )
    return profile, np.concatenate(result.accepted).mean()


def _measure_costs(decoder: Decoder, trial: BatchRequest, draft: DraftConfig) -> list[float]:
    """The costs of a round and of drafter prefill, in baseline decode steps.

    A machine's speed drifts and the result is cached, so each is a median over short paired runs.
    """
    short_trial = dataclasses.replace(trial, max_tokens=min(*trial.limits, _TIMED_TOKENS))
    costs = []
    for _ in range(_TIMED_PAIRS):
        baseline = decoder.run(short_trial, DraftConfig())
        drafted = decoder.run(short_trial, draft)
        step_seconds, round_seconds = (
            result.round_seconds / _count_rounds(result) for result in (baseline, drafted)
        )
        costs.append(
            (
                round_seconds / step_seconds,
                (drafted.prefill_seconds - baseline.prefill_seconds) / step_seconds,
            )
        )
    return np.median(costs, axis=0).tolist()


def _count_rounds(result: BatchResult) -> int:
    return max(map(len, result.accepted))


def _list_candidates(model: Model) -> list[list[DraftConfig]]:
    vocabulary = _DRAFT_VOCABULARY if model.token_count > 2 * _DRAFT_VOCABULARY else 0

    def fit_vocabulary(draft: DraftConfig) -> DraftConfig:
        widths = tuple(min(width, model.token_count) for width in draft.widths)
        return dataclasses.replace(draft, widths=widths, vocabulary=vocabulary)

    all_series = create_drafter(model.config).list_candidates()
    return [list(map(fit_vocabulary, series)) for series in all_series]
