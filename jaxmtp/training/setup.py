"""Run initialization: config validation, data, the compiled step and the training state."""

import dataclasses
import logging

import jax
from etils import epath
from jax.stages import Compiled
from jaxtyping import PyTree

from jaxmtp.config.schema import Config
from jaxmtp.data import frequencies, store
from jaxmtp.data.batches import BatchLoader
from jaxmtp.data.corpus import TRAIN_TOKENIZER, Corpus, has_remote_source, open_corpus
from jaxmtp.data.tokenizer import FILES as TOKENIZER_FILES
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.errors import require
from jaxmtp.hf import config_json
from jaxmtp.loading import StoredModel
from jaxmtp.model.freezing import get_frozen_parts, is_trunk_frozen, split_parts
from jaxmtp.ops.support import check_backends
from jaxmtp.parallel import distributed
from jaxmtp.planning import planner
from jaxmtp.platforms.hardware import Devices
from jaxmtp.runs import checkpoints, frozen_params, metrics_log
from jaxmtp.runs.metadata import (
    ResolvedSettings,
    RunMetadata,
    add_stop_tokens,
    check_workdir_unused,
)
from jaxmtp.runs.provenance import Provenance, get_provenance
from jaxmtp.training import compilation, initialization
from jaxmtp.training.regeneration import own_tokens
from jaxmtp.training.step import TrainState
from jaxmtp.training.user_code_checks import check_user_code
from jaxmtp.utils import files

logger = logging.getLogger(__name__)

RUN_FILES = (
    checkpoints.DIRECTORY,
    frozen_params.DIRECTORY,
    own_tokens.DIRECTORY,
    *metrics_log.FILES.values(),
    *TOKENIZER_FILES,
    frequencies.FILE,
    config_json.GENERATION_FILE,
)


@dataclasses.dataclass(frozen=True)
class RunContext:
    """A run whose config is validated, before its data is opened."""

    config: Config
    workdir: epath.Path
    devices: Devices
    plan: planner.Plan
    metadata: RunMetadata | None  # If the workdir has a checkpoint.
    completed_steps: int  # The step of the newest checkpoint.
    source: StoredModel | None
    regenerated_sources: tuple[str, ...] = ()  # They replace `data.train`.

    @classmethod
    def create(cls, config: Config, workdir: epath.Path, devices: Devices) -> "RunContext":
        checkpoints.check_path(workdir)
        (metadata, completed_steps) = _read_workdir_state(workdir)
        source = None
        if metadata:
            config = cls.resolve_resumed_config(config, metadata, workdir)
        else:
            config, source = initialization.resolve_init_from(config)
        require(
            completed_steps <= config.steps,
            f"steps={config.steps}, but {workdir} is at step {completed_steps:,}.",
        )
        check_backends(config)
        config.model.check_drafter()
        check_user_code(config)
        plan = planner.plan_run(config, devices)
        planner.check_feasible(config, devices, plan)
        return cls(config, workdir, devices, plan, metadata, completed_steps, source)

    @staticmethod
    def resolve_resumed_config(
        config: Config, metadata: RunMetadata, workdir: epath.Path
    ) -> Config:
        """Raises unless `config` may continue the run in `workdir`."""
        if config.init_from:  # The run's checkpoint supersedes `init_from`.
            config = initialization.apply_base_model_config(config, metadata.config.model)
            if config.frozen_dtype == "auto":
                config = dataclasses.replace(config, frozen_dtype=metadata.config.frozen_dtype)
        metadata.check_settings(config, workdir)
        return config

    @property
    def name(self) -> str:
        return self.config.name or self.workdir.name

    @property
    def keep_periods(self) -> tuple[int, ...]:
        """Earlier values count too, so that a resume without `keep_every` deletes nothing."""
        earlier = self.metadata.keep_periods if self.metadata else ()
        return tuple(sorted({*earlier, self.config.keep_every} - {0}))

    def is_stale(self) -> bool:
        return _read_workdir_state(self.workdir) != (self.metadata, self.completed_steps)

    def is_frozen_dtype_wrong(self, requested: Config) -> bool:
        """Whether `init_from`'s tensors, which this may download, contradict its config.json."""
        if not self.source:
            return False
        config = dataclasses.replace(self.config, frozen_dtype=requested.frozen_dtype)
        return initialization.resolve_frozen_dtype(config, self.source.get_dtype) != self.config

    def regenerate_data(self) -> "RunContext":
        """Applies `data.own_tokens`. Every host must call it, because they share the work."""
        if not self.config.data.own_tokens:
            return self
        if self.completed_steps:
            sources = own_tokens.get_workdir_sources(self.config.data, self.workdir)
        else:
            assert self.source
            source = dataclasses.replace(
                self.source.detach_drafter(), tokenizer=self._load_tokenizer()
            )
            # The only directory that every host can read.
            shared_cache = self.workdir / "tokens" if jax.process_count() > 1 else None
            sources = own_tokens.regenerate_sources(self.config, source, shared_cache)
        return dataclasses.replace(self, regenerated_sources=sources)

    def _load_tokenizer(self) -> Tokenizer | None:
        """The tokenizer of the run or of its base model, if it has either."""
        config = self.config
        tokenizer = self.source.tokenizer if self.source else None
        if self.completed_steps:
            tokenizer = Tokenizer.load(self.workdir)
        if config.init_from and not tokenizer:
            is_named = config.data.tokenizer != TRAIN_TOKENIZER
            require(
                is_named, "init_from has no tokenizer.json. Name its tokenizer in data.tokenizer."
            )
            tokenizer = Tokenizer.load(config.data.tokenizer)
        if tokenizer and not self.completed_steps:
            chat_settings = config.data.chat_template, config.data.chat_template_kwargs
            tokenizer = tokenizer.configure_chat(*chat_settings)
        return tokenizer

    def open_data(self) -> tuple[Corpus, BatchLoader]:
        config = self.config
        data = dataclasses.replace(config.data, max_tokens=self._get_max_tokens())
        # The only directory that every host can read.
        if jax.process_count() > 1 and not data.cache:
            data = dataclasses.replace(data, cache=str(self.workdir / "tokens"))
        if self.regenerated_sources:
            data = dataclasses.replace(data, train=self.regenerated_sources, max_tokens=0)
        version = self.metadata.data_version if self.metadata else store.FORMAT_VERSION
        corpus = open_corpus(data, config.model.vocab_size, self._load_tokenizer(), version)
        return corpus, BatchLoader(corpus, config)

    def compile(self, corpus: Corpus, loader: BatchLoader) -> tuple[Config, Compiled]:
        """Returns the resolved config and the compiled step, and writes the run's metadata."""
        config = self.config
        accumulate = self.plan.accumulate
        if metadata := self.metadata:
            self._check_corpus(metadata, corpus)
            for change in metadata.list_changes(config):
                logger.info(f"Changed since the run in {self.workdir}: {change}.")
            if metadata.can_reuse_resolved_settings(config, str(self.devices)):
                config = dataclasses.replace(config, kernel=metadata.choices.kernel)
                accumulate = metadata.choices.accumulate
        logger.info(f"Compiling {self.plan.parameters:,} parameters for {self.devices}.")
        data = dataclasses.replace(config.data, document_masking=loader.masks_documents)
        config = dataclasses.replace(config, data=data)
        config, step = compilation.compile_step(config, self.devices, accumulate)
        # A frozen trunk learns nothing about where a reply ends.
        stop_tokens = () if is_trunk_frozen(config) else corpus.find_stop_tokens()
        distributed.wait_at_barrier()  # Every host has read the old metadata.
        # A finished run trains no further, so new settings must not overwrite its metadata.
        has_ended = (
            self.metadata and self.completed_steps == self.metadata.config.steps == config.steps
        )
        if distributed.is_primary_process() and not has_ended:
            self._write_metadata(config, corpus, stop_tokens)
        return add_stop_tokens(config, stop_tokens), step

    def _write_metadata(self, config: Config, corpus: Corpus, stop_tokens: tuple[int, ...]) -> None:
        choices = ResolvedSettings(str(self.devices), config.kernel, config.accumulate)
        metadata = RunMetadata(
            self.config,
            corpus.digest,
            self._get_max_tokens(),
            choices,
            corpus.version,
            stop_tokens,
            self._get_frozen_parts(),
            self.metadata.frozen_checksum if self.metadata else None,
            self.name,
            self._extend_provenance(),
            self.keep_periods,
        )
        metadata.write(self.workdir)
        corpus.tokenizer.save(self.workdir)
        frequencies.write_token_counts(self.workdir, corpus.token_counts)
        if config.data.own_tokens and not self.completed_steps:
            own_tokens.copy_to_workdir(corpus.data, self.workdir)
        if self.source:
            defaults = config_json.read_generation_config(self.source.directory)
            files.write_atomically(self.workdir / config_json.GENERATION_FILE, defaults)
        elif not self.metadata:  # An earlier attempt, which saved nothing, may have left one.
            (self.workdir / config_json.GENERATION_FILE).unlink(missing_ok=True)

    def _extend_provenance(self) -> tuple[Provenance, ...]:
        current = get_provenance(self.config, self.completed_steps)
        stored = self.metadata.provenance if self.metadata else ()
        history = tuple(entry for entry in stored if entry.first_step < self.completed_steps)
        for field, digest in history[-1].user_code.items() if history else ():
            if digest != current.user_code.get(field):
                logger.warning(
                    f"The file of {field} has changed since step {self.completed_steps:,}."
                )
        return history if history[-1:] == (current,) else (*history, current)

    def load_state(self) -> tuple[int, TrainState]:
        """Returns the number of completed steps, and the state after them.

        A new run also stores its frozen parameters.
        """
        frozen_parts = self._get_frozen_parts()
        if checkpoints.list_saved_steps(self.workdir):
            shapes = compilation.get_state_shapes(self.config)
            _, frozen_shapes = split_parts(frozen_parts, shapes.params)
            frozen = frozen_params.restore_frozen_params(self.workdir, frozen_shapes)
            step, items = checkpoints.restore_latest(self.workdir, self.get_saved_items(shapes))
            logger.info(f"Resuming from step {step:,}.")
            return step, TrainState(items["params"] | frozen, items["optimizer"])
        state = initialization.create_train_state(self.config, self.source)
        _, frozen = split_parts(frozen_parts, state.params)
        frozen_params.save_frozen_params(self.workdir, frozen)
        return 0, state

    def get_saved_items(self, state: TrainState) -> dict[str, PyTree]:
        """The items of `state` that a checkpoint holds."""
        params, _ = split_parts(self._get_frozen_parts(), state.params)
        return state._replace(params=params)._asdict()

    def _get_frozen_parts(self) -> tuple[str, ...]:
        """The parts that are stored once. A run that began in format 1 keeps having none."""
        if self.metadata:
            return self.metadata.frozen_parts
        return tuple(sorted(get_frozen_parts(self.config)))

    def _check_corpus(self, metadata: RunMetadata, corpus: Corpus) -> None:
        metadata.check_data(self.config, corpus.digest, self.workdir)
        require(
            not corpus.is_truncated or self._count_required_tokens() <= self._get_max_tokens(),
            f"The run in {self.workdir} prepared only the {metadata.max_tokens:,} tokens that it "
            f"needed, "
            f"and steps={self.config.steps} would repeat them. Choose another --workdir. To start "
            "from its weights, add --config.init_from.",
        )

    def _get_max_tokens(self) -> int:
        """A started run keeps its truncation point in the corpus, which determines its batches."""
        return self.metadata.max_tokens if self.metadata else self._count_required_tokens()

    def _count_required_tokens(self) -> int:
        config = self.config
        if config.data.max_tokens or not has_remote_source(config.data):
            return config.data.max_tokens
        return config.steps * config.tokens_per_step + 1


def _read_workdir_state(workdir: epath.Path) -> tuple[RunMetadata | None, int]:
    """The workdir's metadata and latest step. Metadata without a checkpoint is ignored."""
    if not RunMetadata.exists(workdir):
        check_workdir_unused(workdir, RUN_FILES)
        return None, 0
    metadata = RunMetadata.read(workdir)
    completed_steps = checkpoints.get_latest_step(workdir)
    return metadata if completed_steps else None, completed_steps
