"""A scheduler with scripted replies, and the commands and files of the regeneration tests."""

import contextlib
import dataclasses
import io
import json
import random
import sys
import types
import zlib

import jaxmtp
from jaxmtp.commands import common
from jaxmtp.decoding.scheduler import Completion
from jaxmtp.main import main
from jaxmtp.training.regeneration import own_tokens, regenerator
from tests.data_helpers import decode_ids, get_backend, make_tokenizer
from tests.helpers import make_random_model, make_tiny_config

END = get_backend().token_to_id("<|end|>")


class Interrupt(BaseException):
    """Ends a command between two steps."""


def export_model(directory, tokenizer=None, seed=0, context_length=256):
    tokenizer = tokenizer or make_tokenizer()
    config = make_tiny_config(
        depth=0, vocab_size=tokenizer.vocab_size, layers=1, context_length=context_length
    )
    model = make_random_model(dataclasses.replace(config, stop_tokens=(END,)), seed)
    jaxmtp.export(model.replace(tokenizer=tokenizer), directory)
    return directory


def compute_reply(prompt, index, seed):
    """Text of 0 to 11 letters that depends on the whole request."""
    rng = random.Random(zlib.crc32(repr((prompt, index, seed)).encode()))
    return "".join(rng.choices("abcdefgh", k=rng.randrange(12)))


class ScriptedScheduler:
    """Finishes one running request in each step, in a random order."""

    def __init__(self):
        self.write_reply = compute_reply
        self.requests = []
        self.finished_count = 0
        self.interrupt_after = None
        self.load_count = 0
        self.pending_counts = []  # At each step.
        self._rng = random.Random(0)

    def load_model(self, *_, **__):
        self.load_count += 1
        return types.SimpleNamespace(stop_tokens=(END,))

    def create(self, model, max_length, batch_size, stop_tokens):
        self.slot_count = batch_size
        self._max_length = max_length
        self._pending = []
        return self

    @property
    def pending_count(self):
        return len(self._pending)

    def get_prompts(self):
        return [decode_ids(request.prompt) for request in self.requests]

    def submit(self, request):
        assert 0 < request.max_tokens <= self._max_length - len(request.prompt)
        assert 0 <= request.seed < 2**32
        self.requests.append(request)
        self._pending.append(request)

    def step(self):
        if self.finished_count == self.interrupt_after:
            raise Interrupt
        self.pending_counts.append(self.pending_count)
        request = self._pending.pop(self._rng.randrange(min(self.slot_count, self.pending_count)))
        text = self.write_reply(decode_ids(request.prompt), request.index, request.seed)
        tokens = [*get_backend().encode(text).ids, END][: request.max_tokens]
        self.finished_count += 1
        return [Completion(request, tokens, is_finished=True)]


def install_scheduler(set_attribute):
    scripted = ScriptedScheduler()
    set_attribute(regenerator, "Scheduler", scripted)
    set_attribute(common, "load_model", scripted.load_model)
    set_attribute(own_tokens, "load_for_decoding", scripted.load_model)
    return scripted


def make_arguments(model, source, output_directory, **flags):
    flags = {"model": model, "input": source, "out": output_directory} | flags
    return ["regenerate", "--json", *(f"--{name}={value}" for name, value in flags.items())]


def run_regenerate(model, source, output_directory, **flags):
    with contextlib.redirect_stdout(io.StringIO()) as stdout:
        assert main(make_arguments(model, source, output_directory, **flags)) == 0
    return json.loads(stdout.getvalue())


def get_error_message(model, source, output_directory, **flags):
    with contextlib.redirect_stderr(io.StringIO()) as stderr:
        assert main(make_arguments(model, source, output_directory, **flags)) == 1
    return stderr.getvalue()


def read_files(directory):
    return {path.name: path.read_text() for path in sorted(directory.glob("*.jsonl"))}


def read_output(directory):
    return list(map(json.loads, "".join(read_files(directory).values()).splitlines()))


if __name__ == "__main__":  # The command line, with scripted replies.
    install_scheduler(setattr)
    sys.exit(main())
