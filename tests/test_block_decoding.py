"""Decoding with the block drafter, against its uncached reference.

Verification hides drafter bugs from the output tokens, so the tests also check accepted counts.
"""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import scipy.special
import scipy.stats

import jaxmtp
from jaxmtp.config.decoding import DraftConfig
from jaxmtp.decoding import autotune
from jaxmtp.errors import UserError
from jaxmtp.platforms.formulation import force_formulation
from tests import block_reference
from tests.helpers import assert_identical, make_random_model, make_tiny_config
from tests.test_decoding import (
    MAX_TOKENS,
    PROMPTS,
    compute_reference_probs,
    generate_samples,
    share_compilations,  # noqa: F401 (an autouse fixture)
)
from tests.test_meshes import use_mesh

VARIANTS = {
    "dspark": {"block_size": 4, "markov_rank": 3},
    "dflash": {"markov_rank": 0, "confidence_head": False, "sample_from_anchor": False},
}
MODEL_SEED = 6
CAPACITY = 128


def make_model(variant="dspark"):
    """A random model with four tokens, so that every accepted count occurs."""
    shape = {"layers": 2, "block_size": 4, "target_layers": (0,), "mask_token": 2}
    drafter = jaxmtp.BlockDrafterConfig(**shape | VARIANTS[variant])
    config = make_tiny_config(depth=0, vocab_size=4, drafter=drafter)
    return make_random_model(config, MODEL_SEED).replace(token_counts=(8, 1, 5, 9))


@functools.partial(jax.jit, static_argnums=(0, 4))
def compute_draft_tables(config, params, tokens, anchor, depth):
    """The logits and confidence logits of each draft, after each possible previous token."""
    _, context = block_reference.run_trunk(config, params, tokens)
    states = block_reference.run_block(config, params, context, anchor, tokens[anchor], depth)
    previous_tokens = jnp.tile(jnp.arange(4), (depth, 1))
    return block_reference.apply_heads(params, states[:, None].repeat(4, 1), previous_tokens)


def compute_expected_accepted_counts(model, draft, prompt, tokens):
    token_ids = sorted([3, 0, 2, 1][: draft.vocabulary or None])
    sequence = prompt + tokens
    anchor = len(prompt)
    counts = []
    while anchor < len(sequence) - 1:
        logits, confidence = jax.device_get(
            compute_draft_tables(
                model.config, model.params, np.resize(sequence, CAPACITY), anchor, draft.depth
            )
        )
        log_probs = scipy.special.log_softmax(logits[..., token_ids], -1)
        beam = [(0, [sequence[anchor]])]
        count = 0
        for row, width in enumerate(draft.widths):
            previous_token = beam[0][1][-1]
            if draft.min_confidence and (
                scipy.special.expit(confidence[row, previous_token]) < draft.min_confidence
            ):
                break
            children = [
                (score + log_probs[row, path[-1], index], [*path, token])
                for score, path in beam
                for index, token in enumerate(token_ids)
            ]
            beam = sorted(children, reverse=True)[:width]
            if sequence[anchor : anchor + row + 2] not in [path for _, path in beam]:
                break
            count += 1
        counts.append(min(count, len(sequence) - anchor - 2))
        anchor += count + 1
    return counts


@pytest.mark.parametrize(
    ("variant", "draft", "formulation"),
    [
        ("dspark", "4", "cpu"),
        ("dspark", "2@3", "gpu"),
        ("dspark", "4:0.4", "cpu"),
        ("dspark", "2,3,2", "cpu"),
        ("dflash", "3", "cpu"),
    ],
)
def test_greedy_tokens_and_accepted_counts_match_reference(variant, draft, formulation):
    model = make_model(variant)
    with force_formulation(formulation):
        result = jaxmtp.generate(model, PROMPTS, MAX_TOKENS, draft=draft)
    assert_identical(model.params, make_model(variant).params)
    draft = DraftConfig.parse(draft)
    for prompt, tokens, counts in zip(PROMPTS, result.tokens, result.accepted, strict=True):
        logits = model(np.resize(prompt + tokens, (1, CAPACITY)))[0, 0] @ model.readout.T
        assert logits.argmax(-1)[len(prompt) - 1 :][:MAX_TOKENS].tolist() == tokens
        assert counts == compute_expected_accepted_counts(model, draft, prompt, tokens)
    assert set(itertools.chain(*result.accepted)) >= set(range(min(draft.depth, 3) + 1))


def test_confidence_cutoff_shortens_some_rounds():
    full, cut = (
        jaxmtp.generate(make_model(), PROMPTS, MAX_TOKENS, draft=draft) for draft in (4, "4:0.4")
    )
    assert sum(map(len, full.accepted)) < sum(map(len, cut.accepted)) < 3 * (MAX_TOKENS - 1)


@pytest.mark.slow
def test_tensor_parallel_decoding_matches_one_device():
    expected = jaxmtp.generate(make_model(), PROMPTS, MAX_TOKENS, draft=4)
    with use_mesh(tensor=4):
        actual = jaxmtp.generate(make_model(), PROMPTS, MAX_TOKENS, draft=4)
    assert (actual.tokens, actual.accepted) == (expected.tokens, expected.accepted)


@pytest.mark.parametrize("draft", ["2", "3@3:0.4"])
def test_samples_match_model_distribution(draft, monkeypatch):
    model = make_model()
    sampling = {"temperature": 1.5, "top_p": 0.9}
    continuations = list(itertools.product(range(4), repeat=4))
    logits = np.asarray(model(np.array([(1, 2, *c) for c in continuations]))[0] @ model.readout.T)
    probs = np.array(
        [
            np.prod(
                [
                    compute_reference_probs(row, **sampling)[t]
                    for row, t in zip(rows[1:5], c, strict=True)
                ]
            )
            for c, rows in zip(continuations, logits, strict=True)
        ]
    )
    samples = generate_samples(model, draft, sampling, monkeypatch).tokens
    counts = np.bincount(np.array(samples) @ 4 ** np.arange(3, -1, -1), minlength=len(probs))
    assert not counts[probs == 0].any()
    expected = probs * len(samples)
    is_frequent = expected >= 5
    observed, expected = (
        np.append(x[is_frequent], x[~is_frequent].sum()) for x in (counts, expected)
    )
    assert scipy.stats.chisquare(observed, expected).pvalue > 1e-3


def test_first_acceptance_equals_one_minus_total_variation(monkeypatch):
    model = make_model()
    result = generate_samples(model, 2, {"temperature": 1.5, "top_p": 0.9}, monkeypatch)
    first_tokens = np.array(result.tokens)[:, 0]
    anchor_token = np.bincount(first_tokens).argmax()
    sequence = np.resize([1, 2, anchor_token], CAPACITY)
    draft_logits, _ = compute_draft_tables(model.config, model.params, sequence, 2, 2)
    p, q = (
        compute_reference_probs(np.asarray(logits), 1.5, top_p=0.9)
        for logits in (
            draft_logits[0, anchor_token],
            model.readout @ model(sequence[None])[0, 0, 2],
        )
    )
    is_accepted = np.array([counts[0] > 0 for counts in result.accepted])[
        first_tokens == anchor_token
    ]
    test = scipy.stats.binomtest(is_accepted.sum(), len(is_accepted), np.minimum(p, q).sum())
    assert test.pvalue > 1e-3


def make_counting_model():
    """Its trunk and its Markov head predict (token + 1) % 16, so every draft is accepted."""
    drafter = jaxmtp.BlockDrafterConfig(layers=1, block_size=3, markov_rank=16)
    config = make_tiny_config(depth=0, vocab_size=16, init_std=0.0, drafter=drafter)
    model = jaxmtp.Model.create(config)
    eye = jnp.eye(16)
    successor = jnp.roll(eye, 1, axis=0)
    markov = {"markov_embedding": eye, "markov_readout": 99 * successor}
    params = {"embedding": eye, "readout": 9 * successor}
    return model.replace(
        params=model.params | params | {"drafter": model.params["drafter"] | markov}
    )


def test_generate_stops_at_any_offset_in_accepted_block():
    model = make_counting_model()
    for count in range(1, 10):
        for max_tokens, stop_token in ((12, count), (count, 15)):
            result = jaxmtp.generate(model, [[0]], max_tokens, draft=3, stop_tokens=[stop_token])
            assert result.tokens == [list(range(1, count + 1))]


def test_evaluate_scores_a_perfect_drafter_one_every_time():
    model = make_counting_model()
    for _ in range(2):
        metrics = jaxmtp.evaluate_drafts(model, [[0], [3, 4]], max_tokens=13)
        assert (metrics["ar"], metrics["tokens_per_round"]) == ([1, 1, 1], 4)
        assert metrics["tv"] == pytest.approx([0, 0, 0], abs=1e-5)


@pytest.mark.slow
def test_auto_draft_is_lossless():
    result = jaxmtp.generate(make_counting_model(), [[0]], 12, draft="auto")
    assert result.tokens == [list(range(1, 13))]


def test_auto_draft_selects_full_block_when_short_chains_are_slower(monkeypatch, tmp_path):
    def profile_draft(decoder, trial, draft):
        token_cost = 0.6 if draft == DraftConfig.parse(3) else 1.5
        return autotune.DraftProfile(str(draft), token_cost=token_cost), 1.0

    monkeypatch.setenv("JAXMTP_CACHE", str(tmp_path))
    monkeypatch.setattr(autotune, "_profile_draft", profile_draft)
    assert jaxmtp.generate(make_counting_model(), [[0]], 9, draft="auto").accepted == [[3, 3]]


@pytest.mark.parametrize(
    ("variant", "draft", "message"),
    [
        ("dspark", 5, "deeper than the drafter's 4 rows"),
        ("dflash", 4, "deeper than the drafter's 3 rows"),
        ("dflash", "3:0.5", "no confidence head"),
        ("dspark", "2,2:0.5", "needs a chain"),
        ("dspark", "3:1.5", "from 0 to below 1"),
    ],
)
def test_unsupported_draft_is_refused(variant, draft, message):
    with pytest.raises(UserError, match=message):
        jaxmtp.generate(make_model(variant), [[1]], 4, draft=draft)
