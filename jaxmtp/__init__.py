"""Multi-token prediction in JAX. Names load on first use, so that `--help` need not import JAX."""

import importlib
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from jaxmtp.config.model import BlockDrafterConfig as BlockDrafterConfig
    from jaxmtp.config.model import HeadsConfig as HeadsConfig
    from jaxmtp.config.model import ModelConfig as ModelConfig
    from jaxmtp.config.parsing import default_config as default_config
    from jaxmtp.config.parsing import load_config as load_config
    from jaxmtp.config.schema import Config as Config
    from jaxmtp.config.schema import Objective as Objective
    from jaxmtp.decoding.generation import generate as generate
    from jaxmtp.decoding.placement import load_for_decoding as load_for_decoding
    from jaxmtp.diagnostics.analysis import diagnose as diagnose
    from jaxmtp.drafters.api import Drafter as Drafter
    from jaxmtp.drafters.recurrent import RecurrentDrafter as RecurrentDrafter
    from jaxmtp.errors import UserError as UserError
    from jaxmtp.evaluation.highlight import highlight_drafts as highlight_drafts
    from jaxmtp.evaluation.perplexity import perplexity as perplexity
    from jaxmtp.evaluation.speculation import evaluate_drafts as evaluate_drafts
    from jaxmtp.evaluation.tasks import evaluate_tasks as evaluate_tasks
    from jaxmtp.experiments.plots import plot_diagnostics as plot_diagnostics
    from jaxmtp.experiments.report import report as report
    from jaxmtp.hf.export import export as export
    from jaxmtp.language_model import Model as Model
    from jaxmtp.loading import load as load
    from jaxmtp.loading.saved import save as save
    from jaxmtp.model.masks import align_states as align_states
    from jaxmtp.model.masks import depth_mask as depth_mask
    from jaxmtp.objectives.losses import linear_cross_entropy as linear_cross_entropy
    from jaxmtp.objectives.losses import mtp_loss as mtp_loss
    from jaxmtp.objectives.losses import reroute as reroute
    from jaxmtp.optim.muon import muon as muon
    from jaxmtp.training.loop import train as train

_PUBLIC_MODULES = {
    "Config": "config.schema",
    "BlockDrafterConfig": "config.model",
    "Drafter": "drafters.api",
    "HeadsConfig": "config.model",
    "Model": "language_model",
    "ModelConfig": "config.model",
    "Objective": "config.schema",
    "RecurrentDrafter": "drafters.recurrent",
    "UserError": "errors",
    "align_states": "model.masks",
    "default_config": "config.parsing",
    "depth_mask": "model.masks",
    "diagnose": "diagnostics.analysis",
    "evaluate_drafts": "evaluation.speculation",
    "evaluate_tasks": "evaluation.tasks",
    "export": "hf.export",
    "generate": "decoding.generation",
    "highlight_drafts": "evaluation.highlight",
    "linear_cross_entropy": "objectives.losses",
    "load": "loading",
    "load_config": "config.parsing",
    "load_for_decoding": "decoding.placement",
    "mtp_loss": "objectives.losses",
    "muon": "optim.muon",
    "perplexity": "evaluation.perplexity",
    "plot_diagnostics": "experiments.plots",
    "report": "experiments.report",
    "reroute": "objectives.losses",
    "save": "loading.saved",
    "train": "training.loop",
}
__all__ = list(_PUBLIC_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _PUBLIC_MODULES:
        raise AttributeError(f"module 'jaxmtp' has no attribute {name!r}")
    return getattr(importlib.import_module(f"jaxmtp.{_PUBLIC_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return __all__
