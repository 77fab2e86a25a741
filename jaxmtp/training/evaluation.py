"""Measures draft acceptance and lm-eval tasks during a run."""

import logging
from collections.abc import Iterator
from pathlib import PurePosixPath
from typing import Any

import jax
import numpy as np
from jax.experimental import multihost_utils

from jaxmtp.config.schema import Config
from jaxmtp.data.evaluation_settings import resolve_data_settings
from jaxmtp.data.normalization import Normalizer
from jaxmtp.data.prompts import read_prompts
from jaxmtp.data.sources import find_files
from jaxmtp.decoding.generation import generate
from jaxmtp.decoding.prompts import encode_prompts
from jaxmtp.errors import UserError
from jaxmtp.evaluation import acceptance
from jaxmtp.language_model import Model, Params
from jaxmtp.parallel import distributed
from jaxmtp.runs.metrics_log import MetricsRecord

logger = logging.getLogger(__name__)


class Evaluator:
    def __init__(self, config: Config, model: Model):
        """Reads and checks every input. `model` needs no parameters."""
        self._config = config
        self._model = model
        settings = config.evaluation
        self._prompts = dict(self._read_prompts())
        self._suite = None
        if settings.tasks:
            from jaxmtp.evaluation.tasks import TaskSuite

            task_data = dict(pair.split("=", 1) for pair in settings.task_data)
            self._suite = TaskSuite.load(settings.tasks, task_data)

    def is_due(self, step: int) -> bool:
        settings = self._config.evaluation
        is_periodic = settings.every > 0 and step % settings.every == 0
        return settings.is_enabled and (is_periodic or step == self._config.steps)

    def __call__(self, params: Params, step: int) -> MetricsRecord:
        """Every host must call it. Each evaluates its own copy, so that none waits for another."""
        with jax.set_mesh(None):
            if jax.process_count() > 1:
                gathered = multihost_utils.process_allgather(params, tiled=True)
                params = jax.device_put(gathered, jax.local_devices()[0])
            with jax.default_device(jax.local_devices()[0]):
                record = dict(self._iterate_metrics(self._model.replace(params=params)))
        distributed.wait_at_barrier()
        scalars = (f"{name} {x:.3f}" for name, x in record.items() if isinstance(x, float))
        logger.info(f"Evaluation at step {step:,}: {', '.join(scalars)}")
        return record

    def _iterate_metrics(self, model: Model) -> Iterator[tuple[str, Any]]:
        settings = self._config.evaluation
        depth = model.config.draft_depth
        for name, prompts in self._prompts.items():
            result = generate(model, prompts, settings.max_tokens, settings.temperature, depth)
            trials = np.sum(
                [acceptance.count_trials(counts, depth) for counts in result.accepted], 0
            )
            rates = acceptance.compute_rates(trials)
            yield f"tokens_per_round/{name}", rates["tokens_per_round"].item()
            yield f"ar/{name}", np.where(trials[0] > 0, rates["ar"], np.nan).tolist()
        if self._suite:
            from jaxmtp.evaluation.harness import HarnessModel

            harness_model = HarnessModel(model.replace_depth(0), draft=0)
            for task, metrics in self._suite.run(harness_model, settings.limit or None).items():
                yield from ((f"{task}/{name}", metric["value"]) for name, metric in metrics.items())

    def _read_prompts(self) -> Iterator[tuple[str, Any]]:
        settings = self._config.evaluation
        source_files = find_files(settings.prompts, "evaluation.prompts")
        stems = [PurePosixPath(file.path).name.partition(".")[0] for file in source_files]
        has_template = bool(self._model.require_tokenizer().chat_templates)
        for file, stem in zip(source_files, stems, strict=True):
            data = resolve_data_settings(self._config.data, file, {})
            normalizer = Normalizer(data, has_template, True, has_chat_prompts=settings.chat)
            prompts: list[Any] = [
                [{"role": "user", "content": p}] if settings.chat and isinstance(p, str) else p
                for p in read_prompts(file, normalizer, settings.limit or None)
            ]
            try:
                ids = encode_prompts(self._model, prompts, settings.max_tokens)
            except UserError as error:
                raise UserError(f"evaluation.prompts: {file.path}: {error}") from error
            yield stem if stems.count(stem) == 1 else file.path, ids
