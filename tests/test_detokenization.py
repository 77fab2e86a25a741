"""Generated text and its stream, against Python's UTF-8 decoder applied after every token."""

import codecs
import random

import pytest
import tokenizers
from tokenizers import decoders

import jaxmtp
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.decoding.detokenization import decode_tokens
from jaxmtp.evaluation.highlight import get_spans_by_depth
from tests.test_decoding import make_counting_model, share_compilations  # noqa: F401 (shares compilations)

# The bytes of each token id. The counting model emits ids in order, and the last is end-of-text.
TOKEN_BYTES = {
    "byte_fallback": [
        *(b"x", b" ab", b"\xe4", b"\xb8", b"\x96", b"\xc3", b"\xa9", b"\x80", b"\n", b" ", b"c"),
        *(b"de", "\ufffd".encode(), b"\xf0", b"\x9f", b""),
    ],
    "byte_level": [
        *(b"x", b" ab", b"\n\xe4", b"\xb8", b"\x96\xc3", b"\xa9", b"\x80", b"c", b" ", b"d"),
        *(b"ea", b"\xef\xbf", b"\xbd", b"b\xf0", b"\x9f", b""),
    ],
}


def make_tokenizer(kind):
    def format_token(raw):
        if kind == "byte_level":
            unprintable_bytes = [b for b in range(256) if b == 32 or not chr(b).isprintable()]
            return "".join(
                chr(256 + unprintable_bytes.index(b) if b in unprintable_bytes else b) for b in raw
            )
        is_byte = len(raw) == 1 and not 32 <= raw[0] < 127
        return f"<0x{raw[0]:02X}>" if is_byte else raw.decode().replace(" ", "▁")

    token_strings = [*map(format_token, TOKEN_BYTES[kind][:-1]), "</s>"]
    vocabulary = {token_string: index for index, token_string in enumerate(token_strings)}
    backend = tokenizers.Tokenizer(tokenizers.models.BPE(vocabulary, [], unk_token="x"))
    llama_steps = decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()
    llama_decoder = decoders.Sequence([*llama_steps, decoders.Strip(" ", 1, 0)])
    backend.decoder = decoders.ByteLevel() if kind == "byte_level" else llama_decoder
    return Tokenizer(backend.to_str())


def decode_reference(kind, tokens, stop_texts=()):
    """Returns the text and the number of tokens up to the first stop text."""
    for count in range(1, len(tokens) + 1):
        raw = b"".join(TOKEN_BYTES[kind][token] for token in tokens[:count])
        text, _ = codecs.utf_8_decode(raw, "replace", count == len(tokens))
        if indices := [text.index(stop) for stop in stop_texts if stop in text]:
            return text[: min(indices)], count
    return text, len(tokens)


def generate_with_stream(model, prompts, max_tokens, **options):
    pieces = [[] for _ in prompts]
    result = jaxmtp.generate(
        model, prompts, max_tokens, on_text=lambda i, piece: pieces[i].append(piece), **options
    )
    return result, pieces


@pytest.mark.parametrize("kind", TOKEN_BYTES)
def test_generate_matches_token_by_token_decoding_for_any_draft_stop_and_length(kind):
    model = make_counting_model().replace(tokenizer=make_tokenizer(kind))
    rng = random.Random(0)
    full_text, _ = decode_reference(kind, range(1, 16))
    for _ in range(40):
        max_tokens = rng.randint(1, 16)
        # Substrings near each other overlap and contain each other.
        start = rng.randrange(len(full_text) - 2)
        starts = [start + rng.randrange(3) for _ in range(rng.randrange(4))]
        stop_texts = [full_text[index : index + rng.randint(1, 5)] for index in starts]
        prompts = [[0], [0, 7 if kind == "byte_level" else 10]]
        all_tokens = [list(range(prompt[-1] + 1, 16))[:max_tokens] for prompt in prompts]
        expected = [decode_reference(kind, tokens, stop_texts) for tokens in all_tokens]
        streams = []
        for draft in (0, 3):
            options = {"draft": draft, "stop_texts": stop_texts}
            result, pieces = generate_with_stream(model, prompts, max_tokens, **options)
            assert list(zip(result.texts, map(len, result.tokens), strict=True)) == expected
            assert list(map("".join, pieces)) == result.texts
            for tokens, accepted in zip(result.tokens, result.accepted, strict=True):
                assert len(tokens) == 1 + sum(count + 1 for count in accepted)
            assert jaxmtp.generate(model, prompts, max_tokens, **options).texts == result.texts
            streams.append(pieces)
        assert streams[0] == streams[1]


@pytest.mark.parametrize("kind", TOKEN_BYTES)
def test_decode_tokens_matches_utf8_decoding_of_random_tokens(kind):
    tokenizer = make_tokenizer(kind)
    rng = random.Random(0)
    for _ in range(300):
        tokens = rng.choices(range(16), k=rng.randint(1, 12))
        assert "".join(decode_tokens(tokenizer, tokens, [0])) == decode_reference(kind, tokens)[0]


@pytest.mark.parametrize(
    ("prompt", "tokens", "expected"),
    [
        ([15], [1], "ab"),  # The tokenizer strips the first space of a text.
        ([0, 15, 15, 15, 15], [1], " ab"),
        ([15, 2, 3, 4], [1], " ab"),
        ([0, 2, 3], [4, 10], "世c"),
        ([0, 2, 3], [10], "c"),
    ],
)
def test_decode_tokens_continues_the_prompt(prompt, tokens, expected):
    assert "".join(decode_tokens(make_tokenizer("byte_fallback"), tokens, prompt)) == expected


def test_get_spans_by_depth_keeps_characters_before_an_incomplete_one():
    pieces = get_spans_by_depth(make_tokenizer("byte_fallback"), [0], [2, 3, 4, 5], accepted=[2])
    assert pieces == [("世", 2), ("\ufffd", 0)]
