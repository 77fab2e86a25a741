"""Tests continuous batching, the KV cache's size, and decoding on several devices."""

import contextlib
import dataclasses
import re

import jax
import numpy as np
import pytest

import jaxmtp
from jaxmtp.config.decoding import DraftConfig, SamplingParams
from jaxmtp.config.model import ExpertsConfig
from jaxmtp.config.schema import MeshConfig
from jaxmtp.decoding import memory, step
from jaxmtp.decoding.engine import Engine
from jaxmtp.decoding.placement import get_inference_params
from jaxmtp.decoding.scheduler import Request, Scheduler
from jaxmtp.parallel import sharding
from jaxmtp.platforms import hardware
from jaxmtp.platforms.formulation import FORMULATIONS, force_formulation
from tests.helpers import make_random_model, make_tiny_config
from tests.test_decoding import (
    MAX_TOKENS,
    PROMPTS,
    compute_expected_accepted_counts,
    decode_greedy_reference,
    make_counting_model,
    make_four_token_model,
    share_compilations,  # noqa: F401 (an autouse fixture)
)


@pytest.fixture
def step_calls(monkeypatch):
    """Records each call of `Engine.step` as (engine, capacity, output)."""
    calls = []
    original_step = Engine.step

    def record_step(engine, *arguments):
        calls.append((engine, engine.capacity, original_step(engine, *arguments)))
        return calls[-1][2]

    monkeypatch.setattr(Engine, "step", record_step)
    return calls


def count_rounds(step_calls):
    return sum((np.asarray(output) != step.NO_TOKEN).any((1, 2)).sum() for *_, output in step_calls)


def run_to_completion(scheduler, requests):
    completions = list(map(scheduler.submit, requests))
    while scheduler.pending_count:
        scheduler.step()
    return completions


@pytest.mark.parametrize(
    ("formulation", "draft"), [("cpu", "0"), ("cpu", "3"), ("gpu", "3"), ("gpu", "2,4,3,4")]
)
def test_scheduler_matches_uncached_reference_for_any_arrival_order(formulation, draft):
    model = make_four_token_model()
    draft = DraftConfig.parse(draft)
    rng = np.random.default_rng(0)
    requests = [
        Request(PROMPTS[rng.integers(3)], int(rng.choice([1, 2, 7, 20, 40]))) for _ in range(24)
    ]
    with force_formulation(formulation):
        scheduler = Scheduler.create(model, 64, 4, draft=draft, max_replica_count=1)
        completions = []
        for request in requests:
            completions.append(scheduler.submit(request))
            scheduler.is_streaming = bool(rng.integers(2))
            for _ in range(rng.integers(3)):
                scheduler.step()
        run_to_completion(scheduler, [])
    for request, completion in zip(requests, completions, strict=True):
        expected = decode_greedy_reference("sequential", tuple(request.prompt))[
            : request.max_tokens
        ]
        assert completion.tokens == expected
        assert completion.accepted == compute_expected_accepted_counts(
            model, draft, request.prompt, expected
        )


@pytest.mark.parametrize(("formulation", "rounds_per_refill"), [("cpu", 0), ("gpu", 1)])
def test_scheduler_refills_a_slot_as_soon_as_it_stops(formulation, rounds_per_refill, step_calls):
    # The counting model stops after 15 - prompt tokens, which the scheduler cannot know beforehand.
    requests = [Request([0 if index % 8 == 0 else 12], 40) for index in range(64)]
    with force_formulation(formulation):
        scheduler = Scheduler.create(make_counting_model(), 64, 4, [15], max_replica_count=1)
        completions = run_to_completion(scheduler, requests)
    assert [c.tokens for c in completions] == [list(range(r.prompt[0] + 1, 16)) for r in requests]
    # Prefill produces each first token. The last long request can finish alone.
    slot_rounds = sum(len(c.tokens) - 1 + rounds_per_refill for c in completions)
    assert count_rounds(step_calls) <= slot_rounds / 4 + 14


def test_generate_applies_one_limit_to_each_prompt():
    limits = [3, MAX_TOKENS, 1]
    result = jaxmtp.generate(make_four_token_model(), PROMPTS, limits, draft=3)
    assert result.tokens == [
        decode_greedy_reference("sequential", tuple(prompt))[:limit]
        for prompt, limit in zip(PROMPTS, limits, strict=True)
    ]


@pytest.mark.parametrize(
    ("max_tokens", "message"),
    [([1, 2], "2 limits for 3 prompts"), ([1, 0, 2], "not 0"), ([1, 2.5, 2], "not 2.5")],
)
def test_generate_rejects_invalid_limits(max_tokens, message):
    with pytest.raises(jaxmtp.UserError, match=message):
        jaxmtp.generate(make_four_token_model(), PROMPTS, max_tokens)


def test_sampled_tokens_do_not_depend_on_other_requests():
    settings = [(0.0,), (1.5,), (2.0, 2), (2.0, 0, 0.8), (3.0, 3, 0.9)]
    requests = [
        Request(PROMPTS[index % 3], 10 + index, index, 7, SamplingParams(*settings[index % 5]))
        for index in range(10)
    ]

    def decode_requests(requests):
        scheduler = Scheduler.create(make_four_token_model(), 64, 4)
        return [completion.tokens for completion in run_to_completion(scheduler, requests)]

    unbatched_tokens = [decode_requests([request])[0] for request in requests]
    assert decode_requests(requests) == unbatched_tokens
    assert decode_requests(requests[::-1]) == unbatched_tokens[::-1]
    assert unbatched_tokens[0] == decode_greedy_reference("sequential", tuple(PROMPTS[0]))[:10]
    assert len({tuple(tokens[:10]) for tokens in unbatched_tokens}) > 7


def test_stop_text_frees_the_slot_without_waiting_for_the_device(model_with_tokenizer):
    prompts = ["the cat", "a dog", "sat on", "the park", "ran"]
    arguments = {"max_tokens": 30, "draft": 0, "batch_size": 2}
    texts = jaxmtp.generate(model_with_tokenizer, prompts, **arguments).texts
    stop_text = next(character for character in texts[0][3:] if character.isascii())
    with force_formulation("gpu"), limit_devices(1):
        result = jaxmtp.generate(model_with_tokenizer, prompts, stop_texts=[stop_text], **arguments)
    assert result.texts == [text.partition(stop_text)[0] for text in texts]
    assert [len(counts) + 1 for counts in result.accepted] == list(map(len, result.tokens))


@contextlib.contextmanager
def limit_devices(count):
    devices = jax.local_devices()[:count]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(jax, "local_devices", lambda: devices)
        yield


@pytest.mark.slow
def test_cache_shrinks_after_a_prompt_that_is_longer_than_a_pack(step_calls):
    model = make_counting_model()
    prompts = [[3] * (FORMULATIONS["cpu"].prefill_pack_tokens + 9), [1], [2]]
    result = jaxmtp.generate(model, prompts, 5, draft=0, batch_size=1)
    assert result.tokens == [[4, 5, 6, 7, 8], [2, 3, 4, 5, 6], [3, 4, 5, 6, 7]]
    assert [capacity for _, capacity, _ in step_calls] == [1024, 128, 128]


def test_generate_rejects_oversized_request_and_reports_max_length(monkeypatch):
    model = make_counting_model()
    monkeypatch.setattr(hardware, "get_free_memory", lambda _: 2**24)
    with monkeypatch.context() as patch:
        patch.setattr(Engine, "__init__", None)  # No work may start.
        with pytest.raises(jaxmtp.UserError, match="A sequence of 100,001 tokens") as error:
            jaxmtp.generate(model, [[0]], 100_000, draft=0)
    max_length = int(re.search(r"fits has ([\d,]+)", str(error.value))[1].replace(",", ""))
    result = jaxmtp.generate(model, [[0], [1]], max_length - 1, draft=0, stop_tokens=[3])
    assert result.tokens == [[1, 2, 3], [2, 3]]
    with pytest.raises(jaxmtp.UserError, match="The longest that fits"):
        jaxmtp.generate(model, [[0]], max_length, draft=0)


@pytest.mark.parametrize("draft", ["0", "3", "3,2"])
def test_memory_model_covers_the_engine_state(draft):
    model = make_random_model(make_tiny_config(layers=3))
    draft = DraftConfig.parse(draft)
    estimate_bytes = memory.MemoryModel(model.config, 4, draft=draft).estimate_bytes
    weights = get_inference_params(model)
    state = jax.eval_shape(lambda: step.init_state(weights, draft, 64, 4096))
    state_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in jax.tree.leaves(state))
    assert state_bytes <= estimate_bytes(128, 4096) - estimate_bytes(64, 4096) < 3 * state_bytes


def test_plan_shards_a_model_that_needs_it_and_replicates_the_rest():
    chip = hardware.parse_device_spec("h100").chip
    qwen_32b = jaxmtp.ModelConfig(151_936, 5120, 64, 25_600, 128, query_heads=64, kv_heads=8)
    plan = memory.plan_decoding(qwen_32b, 2, chip, 8, batch_size=256, max_length=4096)
    assert (plan.tensor, plan.replica_count) == (4, 2)
    cache_bytes = plan.slot_count * 4096 * 64 * 2 * 8 * 128 * 2 / 4
    assert 0.5 * chip.memory < cache_bytes < plan.bytes_per_device < chip.memory
    with pytest.raises(jaxmtp.UserError, match="need at least 2"):
        memory.plan_decoding(qwen_32b, 2, chip, 1, batch_size=1, max_length=128)


@pytest.mark.parametrize(
    ("tensor", "changes", "draft"),
    [
        (2, {"qkv_bias": True, "qk_norm": True}, "2,1"),
        (4, {"tied_readout": True}, "2@20"),  # More devices than KV heads.
        (2, {"experts": ExpertsConfig(4, ffn_width=8)}, "0"),
    ],
)
@pytest.mark.slow
def test_tensor_parallel_decoding_shards_the_cache(tensor, changes, draft, step_calls):
    model = make_random_model(make_tiny_config(vocab_size=40, layers=1, **changes))
    with jax.set_mesh(sharding.make_mesh(MeshConfig(tensor=tensor))):
        shardings = sharding.get_shardings(sharding.add_shardings(model.params))
    sharded_model = model.replace(params=jax.device_put(model.params, shardings))
    result = jaxmtp.generate(sharded_model, PROMPTS, 12, draft=draft, batch_size=2)
    for prompt, tokens in zip(PROMPTS, result.tokens, strict=True):
        states = model(np.resize(prompt + tokens, (1, 32)))[0, 0, len(prompt) - 1 :][:12]
        assert (states @ model.readout.T).argmax(-1).tolist() == tokens
    keys = step_calls[-1][0]._state.caches.trunk[0].keys
    assert keys.sharding.shard_shape(keys.shape)[1] == 1
    assert len(keys.devices()) == tensor
    assert sharding.get_shardings(sharded_model.params) == shardings


def test_replicas_decode_on_idle_devices(step_calls, monkeypatch):
    formulation = dataclasses.replace(FORMULATIONS["cpu"], uses_replicas=True)
    monkeypatch.setitem(FORMULATIONS, "cpu", formulation)
    prompts = [[index] for index in range(8)]
    result = jaxmtp.generate(make_counting_model(), prompts, 6, draft=0, batch_size=4)
    assert result.tokens == [list(range(index + 1, index + 7)) for index in range(8)]
    assert {device for *_, output in step_calls for device in output.devices()} == set(
        jax.devices()[:2]
    )
