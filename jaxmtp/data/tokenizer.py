"""A Hugging Face tokenizer that treats all input as plain text."""

import functools
import hashlib
import json
import os
import typing
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import tokenizers
from etils import epath

from jaxmtp.config.option_names import get_option_name
from jaxmtp.errors import UserError, require
from jaxmtp.utils import hub
from jaxmtp.utils.files import read_json, resolve_path, write_atomically, write_json

if typing.TYPE_CHECKING:
    from jaxmtp.data.chat import ChatEncoder

END_OF_TEXT = "<|endoftext|>"
FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "chat_template.jinja",
    "special_tokens_map.json",
)
_TEMPLATE_DIRECTORY = "additional_chat_templates"
DOWNLOAD_PATTERNS = (*FILES, f"{_TEMPLATE_DIRECTORY}/*.jinja")
_END_OF_TEXT_CANDIDATES = (END_OF_TEXT, "<|end_of_text|>", "</s>", "<eos>")
_MIN_BPE_VOCABULARY = 257  # Every byte, and end-of-text.


class Tokenizer:
    """Special-token strings in the input are encoded as text, so only the caller can end a
    document.
    """

    def __init__(self, definition: str, settings: Mapping[str, Any] | None = None):
        """Takes the text of a tokenizer.json, and the contents of its tokenizer_config.json."""
        self.definition = definition
        settings = settings or {}
        self._named_tokens = {
            name: token["content"] if isinstance(token, Mapping) else token
            for name, token in settings.items()
            if name.endswith("_token") and token and isinstance(token, str | Mapping)
        }
        try:
            self._backend = tokenizers.Tokenizer.from_str(definition)
        except Exception as error:  # tokenizers raises only `Exception`.
            raise UserError(f"This is not a valid tokenizer.json: {error}") from error
        vocabulary = self._backend.get_vocab()
        eos_token = self._named_tokens.get("eos_token")
        candidates = [
            s for s in ([eos_token] if eos_token else _END_OF_TEXT_CANDIDATES) if s in vocabulary
        ]
        require(
            candidates,
            "The tokenizer has no end-of-text token: set eos_token in tokenizer_config.json.",
        )
        self.end_of_text = self._named_tokens["eos_token"] = candidates[0]
        self.end_of_text_id: int = vocabulary[self.end_of_text]
        # The first input token for a sequence with an empty context.
        start = self._named_tokens.get("bos_token", self.end_of_text)
        self.start_id: int = vocabulary.get(start, self.end_of_text_id)
        self.vocab_size: int = max(vocabulary.values()) + 1
        self.settings = {
            "tokenizer_class": "PreTrainedTokenizerFast",
            **settings,
            "eos_token": candidates[0],
        }
        self._disable_special_token_parsing(self._backend)

        # The ids that the post-processor prepends, such as BOS.
        probe = self._backend.encode("a")
        self.prefix: list[int] = (
            probe.ids[: probe.sequence_ids.index(0)] if 0 in probe.sequence_ids else []
        )

    @functools.cached_property
    def fingerprint(self) -> str:
        canonical = json.dumps([json.loads(self.definition), self.end_of_text], sort_keys=True)
        return hashlib.sha256(canonical.encode()).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Tokenizer) and other.fingerprint == self.fingerprint

    def __hash__(self) -> int:
        return hash(self.fingerprint)

    def __reduce__(self) -> tuple[type["Tokenizer"], tuple[str, Mapping[str, Any]]]:
        # The library's pickling drops `encode_special_tokens`.
        return Tokenizer, (self.definition, self.settings)

    @classmethod
    def load(cls, name: str | os.PathLike[str]) -> "Tokenizer":
        """Opens a tokenizer.json, a directory with one, or a model on the Hugging Face hub."""
        path = hub.fetch_model_files(name, DOWNLOAD_PATTERNS)
        file = path / FILES[0] if path.is_dir() else path
        require(
            file.exists(), f"The tokenizer {name} does not exist, or contains no tokenizer.json."
        )
        return cls(file.read_bytes().decode("utf-8-sig"), _read_settings(file.parent))

    def configure_chat(self, template: str = "", variables_json: str = "") -> "Tokenizer":
        """Returns a tokenizer with other chat settings, which `save` keeps.

        Args:
          template: The name of one of the tokenizer's templates, or the path of a Jinja file.
          variables_json: A JSON object of template variables, such as `enable_thinking`.
        """
        if not template and not variables_json:
            return self
        from jaxmtp.data.templates import compile_template

        settings = dict(self.settings)
        templates = self.chat_templates
        if template:
            source = templates.get(template) or _read_template_file(template, templates)
            settings["chat_template"] = source
            templates = {"default": source}
        variables = json.loads(variables_json or "{}")
        template_variables = set().union(
            *(compile_template(t).variable_names for t in templates.values())
        )
        require(
            variables.keys() <= template_variables,
            f"{get_option_name('data.chat_template_kwargs')}: the chat template has no variable "
            f"{', '.join(sorted(variables.keys() - template_variables))}.",
        )
        if variables:
            settings["chat_template_kwargs"] = self.chat_variables | variables
        return Tokenizer(self.definition, settings)

    @classmethod
    def train(cls, texts: Iterable[str], vocab_size: int) -> "Tokenizer":
        """A byte-level BPE of at most `vocab_size` tokens."""
        require(
            vocab_size >= _MIN_BPE_VOCABULARY,
            f"model.vocab_size must be at least {_MIN_BPE_VOCABULARY} to train a tokenizer.",
        )
        backend = tokenizers.Tokenizer(tokenizers.models.BPE())
        backend.pre_tokenizer = tokenizers.pre_tokenizers.ByteLevel(add_prefix_space=False)
        backend.decoder = tokenizers.decoders.ByteLevel()
        trainer = tokenizers.trainers.BpeTrainer(
            vocab_size=vocab_size,
            special_tokens=[END_OF_TEXT],
            initial_alphabet=tokenizers.pre_tokenizers.ByteLevel.alphabet(),
            show_progress=False,
        )
        backend.train_from_iterator(texts, trainer)
        return cls(backend.to_str())

    def save(self, directory: epath.Path) -> None:
        write_json(directory / "tokenizer_config.json", self.settings)
        write_atomically(directory / "tokenizer.json", self.definition)

    def encode(self, text: str) -> list[int]:
        return self.encode_batch([text])[0]

    def encode_batch(self, texts: Sequence[str], continues: bool = False) -> list[list[int]]:
        """Encodes in parallel. With `continues`, no prefix space is added."""
        backend = self._continuation_backend if continues and texts else self._backend
        return [e.ids for e in backend.encode_batch_fast(texts, add_special_tokens=False)]

    def decode(self, ids: Iterable[int]) -> str:
        return self._backend.decode([int(token) for token in ids])

    def get_token_string(self, token: int) -> str:
        """The vocabulary's own string for `token`, which is empty for an unknown id."""
        return self._backend.id_to_token(int(token)) or ""

    def get_special_token_ids(self, strings: Iterable[str]) -> list[int]:
        """The ids of those `strings` that are special tokens, which `decode` omits."""
        ids = map(self._backend.token_to_id, strings)
        return [token for token in ids if token is not None and not self.decode([token])]

    @property
    def added_token_ids(self) -> list[int]:
        return list(self._backend.get_added_tokens_decoder())

    @functools.cached_property
    def special_token_ids(self) -> frozenset[int]:
        """The ids that `decode` omits."""
        added = self._backend.get_added_tokens_decoder()
        return frozenset(index for index, token in added.items() if token.special)

    @property
    def chat_templates(self) -> dict[str, str]:
        """The Jinja sources by name. A tokenizer with one template names it "default"."""
        return _index_templates(self.settings.get("chat_template"))

    @property
    def chat_variables(self) -> dict[str, Any]:
        return self.settings.get("chat_template_kwargs") or {}

    @property
    def chat_settings(self) -> str:
        """Every value that its chat templates are given, in a canonical form."""
        return json.dumps(self._named_tokens | self.chat_variables, sort_keys=True)

    @functools.cached_property
    def default_chat(self) -> "ChatEncoder":
        """Uses the default template even for conversations with tools."""
        return self.configure_chat("default").chat

    @functools.cached_property
    def chat(self) -> "ChatEncoder":
        from jaxmtp.data.chat import ChatEncoder

        require(
            self.chat_templates,
            "The tokenizer has no chat template, so it cannot encode chat messages. Set "
            f"{get_option_name('data.chat_template')} to a Jinja file.",
        )
        backend = tokenizers.Tokenizer.from_str(self.definition)
        self._disable_special_token_parsing(backend)
        return ChatEncoder(self.chat_templates, backend, self._named_tokens | self.chat_variables)

    @functools.cached_property
    def _continuation_backend(self) -> tokenizers.Tokenizer:
        definition = json.loads(self.definition)
        steps = {
            n: _remove_prefix_space(definition.get(n)) for n in ("normalizer", "pre_tokenizer")
        }
        if definition | steps == definition:
            return self._backend
        backend = tokenizers.Tokenizer.from_str(json.dumps(definition | steps))
        self._disable_special_token_parsing(backend)
        return backend

    def _disable_special_token_parsing(self, backend: tokenizers.Tokenizer) -> None:
        added = {token.content: token for token in backend.get_added_tokens_decoder().values()}
        # Some tokenizers leave control tokens unmarked.
        control_tokens = [text for text in added if text.startswith("<|") and text.endswith("|>")]
        unmarked = [
            t for t in (self.end_of_text, *control_tokens) if t not in added or not added[t].special
        ]
        backend.add_special_tokens(unmarked)
        backend.encode_special_tokens = True
        backend.no_truncation()
        backend.no_padding()


def _read_settings(directory: epath.Path) -> dict[str, Any]:
    """Merges the files beside a tokenizer.json into one tokenizer_config.json."""
    settings_file, template_file, tokens_file = (directory / name for name in FILES[1:])
    settings = read_json(settings_file) if settings_file.exists() else {}
    if tokens_file.exists():
        named_tokens = {
            k: v for k, v in read_json(tokens_file).items() if k.endswith("_token") and v
        }
        # transformers prefers this file only for settings that predate `added_tokens_decoder`.
        is_preferred = "added_tokens_decoder" not in settings
        settings |= {k: v for k, v in named_tokens.items() if is_preferred or not settings.get(k)}
    template_files = {f.stem: f for f in sorted((directory / _TEMPLATE_DIRECTORY).glob("*.jinja"))}
    template_files |= {"default": template_file} if template_file.exists() else {}
    if template_files:
        templates = _index_templates(settings.get("chat_template"))
        templates |= {name: _read_template(file) for name, file in template_files.items()}
        named_list = [{"name": name, "template": text} for name, text in templates.items()]
        is_single = templates.keys() == {"default"}
        settings["chat_template"] = templates["default"] if is_single else named_list
    return settings


def _index_templates(setting: Any) -> dict[str, str]:
    if isinstance(setting, list):
        return {entry["name"]: entry["template"] for entry in setting}
    return {"default": setting} if isinstance(setting, str) and setting else dict(setting or {})


def _read_template(file: epath.Path) -> str:
    return file.read_bytes().decode("utf-8-sig")


def _read_template_file(path: str, templates: Mapping[str, str]) -> str:
    require(
        resolve_path(path).exists(),
        f"{get_option_name('data.chat_template')}: {path} is neither a file nor one of the "
        f"tokenizer's templates ({', '.join(templates) or 'it has none'}).",
    )
    return _read_template(resolve_path(path))


def _remove_prefix_space(step: Any) -> Any:
    if isinstance(step, list):
        return [_remove_prefix_space(inner) for inner in step if inner["type"] != "Prepend"]
    if not isinstance(step, dict) or step["type"] == "Prepend":
        return None
    changes = {"prepend_scheme": "never", "add_prefix_space": False}
    changes |= {
        n: _remove_prefix_space(step[n]) for n in ("normalizers", "pretokenizers") if n in step
    }
    return {name: changes.get(name, value) for name, value in step.items()}
