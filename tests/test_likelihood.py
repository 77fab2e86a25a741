"""Tests packed scoring, perplexity and `HarnessModel` against a per-sequence reference."""

import json
import math

import jax
import numpy as np
import pytest
from lm_eval.api.instance import Instance

import jaxmtp
from jaxmtp.evaluation.harness import HarnessModel
from jaxmtp.evaluation.highlight import get_spans_by_depth
from jaxmtp.evaluation.likelihood import Span, score_spans


def compute_reference_log_probs(model, ids):
    """Returns the log probability of each token in `ids[1:]`, and whether it is the argmax."""
    hidden_states = model(np.resize(ids[:-1], (1, 48)))[0, 0, : len(ids) - 1]
    log_probs = np.asarray(
        jax.nn.log_softmax(np.asarray(hidden_states) @ np.asarray(model.readout).T)
    )
    return log_probs[np.arange(len(log_probs)), ids[1:]], log_probs.argmax(-1) == ids[1:]


def make_requests(*request_arguments):
    return [Instance("loglikelihood", {}, arguments, 0) for arguments in request_arguments]


def test_score_with_packing_matches_unpacked_reference(model_with_tokenizer):
    rng = np.random.default_rng(0)
    sequences = [rng.integers(270, size=rng.choice([2, 9, 49])).tolist() for _ in range(90)]
    # Exactly one of the 270 values of last_id is the argmax.
    sequences += [[*sequences[0][:-1], last_id] for last_id in range(270)]
    spans = [
        Span(ids, range(len(ids) - 1 - index % (len(ids) - 1), len(ids)))
        for index, ids in enumerate(sequences[:90])
    ]
    spans += [Span(ids, [len(ids) - 1]) for ids in sequences[90:]] + [Span([1, 2], [])]
    actual = score_spans(model_with_tokenizer, spans)
    for span_index, (ids, targets) in enumerate(spans[:95]):
        log_probs, is_greedy = (
            array[np.array(targets) - 1]
            for array in compute_reference_log_probs(model_with_tokenizer, ids)
        )
        assert actual.log_probability[span_index] == pytest.approx(log_probs.sum(), 1e-4)
        assert actual.is_greedy[span_index] == is_greedy.all()
    assert np.exp(actual.log_probability[90:-1]).sum() == pytest.approx(1, 1e-4)
    assert actual.is_greedy[90:-1].sum() == 1
    assert actual.log_probability[-1] == 0


def test_perplexity_scores_each_document_independently(model_with_tokenizer, tmp_path, monkeypatch):
    monkeypatch.setattr("jaxmtp.data.examples.CHUNK_CHARACTERS", 30)
    records = [
        {"text": "the cat sat\non the café mat\n" * 4},
        {"text": ""},
        {"prompt": "a dog", "completion": " ran"},
    ]
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, records)))
    encode = model_with_tokenizer.tokenizer.encode
    seq_len = 8
    document_ids = [model_with_tokenizer.tokenizer.end_of_text_id, *encode(records[0]["text"])]
    windows = [
        document_ids[start : start + seq_len + 1]
        for start in range(0, len(document_ids) - 1, seq_len)
    ]
    document_log_probs = np.concatenate(
        [compute_reference_log_probs(model_with_tokenizer, window)[0] for window in windows]
    )
    completion_log_probs = compute_reference_log_probs(model_with_tokenizer, encode("a dog ran"))[
        0
    ][len(encode("a dog")) - 1 :]

    (result,) = jaxmtp.perplexity(model_with_tokenizer, tmp_path / "a.jsonl", seq_len).values()
    total_nats = -document_log_probs.sum() - completion_log_probs.sum()
    byte_count = len(records[0]["text"].encode()) + len(" ran")
    assert (result["tokens"], result["bytes"]) == (
        len(document_log_probs) + len(completion_log_probs),
        byte_count,
    )
    assert result["perplexity"] == pytest.approx(math.exp(total_nats / result["tokens"]), 1e-4)
    assert result["bits_per_byte"] == pytest.approx(total_nats / math.log(2) / byte_count, 1e-5)
    (limited_result,) = jaxmtp.perplexity(
        model_with_tokenizer, tmp_path / "a.jsonl", seq_len, limit=1
    ).values()
    assert limited_result["tokens"] == len(document_log_probs)
    with pytest.raises(jaxmtp.UserError, match="context length of 48"):
        jaxmtp.perplexity(model_with_tokenizer, tmp_path / "a.jsonl", 49)


def test_harness_computes_conditional_and_rolling_loglikelihood(model_with_tokenizer):
    harness_model = HarnessModel(model_with_tokenizer, seq_len=6)
    encode = model_with_tokenizer.tokenizer.encode
    prefix_ids = [model_with_tokenizer.tokenizer.end_of_text_id]
    scoring_requests = make_requests(("123456789", "01"), ("", "12"))
    assert [
        log_prob for log_prob, _ in harness_model.loglikelihood(scoring_requests)
    ] == pytest.approx(
        [
            compute_reference_log_probs(model_with_tokenizer, encode("5678901"))[0][-2:].sum(),
            compute_reference_log_probs(model_with_tokenizer, prefix_ids + encode("12"))[0].sum(),
        ],
        1e-4,
    )
    # The last window overlaps the previous one so that it has seq_len=6 input tokens.
    expected_total = compute_reference_log_probs(
        model_with_tokenizer, prefix_ids + encode("123456")
    )[0].sum()
    expected_total += compute_reference_log_probs(model_with_tokenizer, encode("2345678"))[0][
        -2:
    ].sum()
    rolling_log_probs = harness_model.loglikelihood_rolling(make_requests(("12345678",), ("",)))
    assert rolling_log_probs == pytest.approx([expected_total, 0], 1e-4)


@pytest.mark.parametrize(
    ("context", "continuation"), [("t", "he"), ("t", "he dog"), ("th", "e dog")]
)
def test_harness_scores_text_that_merges_into_the_context(
    model_with_tokenizer, context, continuation
):
    encode = model_with_tokenizer.tokenizer.encode
    assert len(encode("the")) == 1
    context_ids = encode(context)
    continuation_ids = encode(continuation)
    expected = compute_reference_log_probs(model_with_tokenizer, context_ids + continuation_ids)[0][
        -len(continuation_ids) :
    ].sum()
    ((actual, _),) = HarnessModel(model_with_tokenizer).loglikelihood(
        make_requests((context, continuation))
    )
    assert actual == pytest.approx(expected, 1e-4)


@pytest.mark.parametrize("context", ["the", ""])
def test_harness_rejects_empty_continuation(model_with_tokenizer, context):
    with pytest.raises(jaxmtp.UserError, match="continuation"):
        HarnessModel(model_with_tokenizer).loglikelihood(make_requests((context, "")))


def test_generate_truncates_at_stop_text_with_and_without_drafts(model_with_tokenizer):
    prompts = ["the cat", "a dog"]
    full_result = jaxmtp.generate(model_with_tokenizer, prompts, 24, draft=0)
    stop_text = full_result.texts[0][5:8]
    expected = [text.split(stop_text)[0] for text in full_result.texts]
    streamed_texts = ["", ""]

    def append_text(index, text):
        streamed_texts[index] += text

    truncated_result = jaxmtp.generate(
        model_with_tokenizer, prompts, 24, draft=0, stop_texts=[stop_text], on_text=append_text
    )
    assert truncated_result.texts == streamed_texts == expected
    assert len(truncated_result.tokens[0]) < len(full_result.tokens[0])
    generation_requests = make_requests(
        *((prompt, {"until": [stop_text], "max_gen_toks": 24}) for prompt in prompts)
    )
    assert (
        HarnessModel(model_with_tokenizer, draft=2).generate_until(generation_requests) == expected
    )
    with pytest.raises(jaxmtp.UserError, match="--max_tokens"):
        HarnessModel(model_with_tokenizer).generate_until(
            make_requests(("a", {"max_gen_toks": 48}))
        )


def test_get_spans_by_depth_labels_text_with_draft_depth(model_with_tokenizer):
    tokens = model_with_tokenizer.tokenizer.encode("1<é45")  # "é" encodes to 2 tokens.
    spans = get_spans_by_depth(model_with_tokenizer.tokenizer, [7], tokens, accepted=[2, 1])
    assert spans == [("1", 0), ("<", 1), ("é", 0), ("4", 1), ("5", 0)]
