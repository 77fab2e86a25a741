"""A run's config, as frozen dataclasses that validate themselves. Imports no JAX."""

import dataclasses
import itertools
import json
import math
import re
from collections.abc import Mapping
from typing import Any, Literal

from jaxmtp.config.base import ConfigBase
from jaxmtp.config.model import HeadsConfig, ModelConfig, add_custom_settings, remove_custom_drafter
from jaxmtp.config.user_code import CustomSettings
from jaxmtp.errors import require
from jaxmtp.utils.integers import list_divisors

Kernel = Literal["auto", "xla", "pallas_tpu", "pallas_gpu"]
Divergence = Literal["kl", "reverse_kl", "hybrid_kl", "tv", "log_acceptance"]
Coefficients = Literal["paper", "polar_express"]
ExportFormat = Literal["transformers", "vllm", "dspark"]
# Piecewise-linear knots: (fraction of the run, factor).
Schedule = tuple[tuple[float, float], ...]


# In `data.prompt_template`: an escaped {{name}}, or the {name} of a record's field.
PLACEHOLDER = re.compile(r"\{(\{(?!prompt\})[^\W\d]\w*\})\}|\{([^\W\d]\w*)\}")


def _is_json_object(text: str) -> bool:
    try:
        return isinstance(json.loads(text), dict)
    except ValueError:
        return False


@dataclasses.dataclass(frozen=True)
class Objective(ConfigBase):
    """What the heads are trained to do. docs/objectives.md gives the equations."""

    prefix = "objective."

    name: Literal["ntp", "mtp", "soft_mtp", "kl_mtp", "mtp_d", "dspark"] = "soft_mtp"
    weight: float = 1.0  # λ, for mtp, soft_mtp and kl_mtp.
    alpha: float = 0.3  # mtp_d: the weight of each depth's cross-entropy.
    beta: float = 0.5  # mtp_d: the weight of each depth's divergence.
    top_n: int = 10_000  # mtp_d: the teacher's top-N truncation. 0 disables it.
    divergence: Divergence = "kl"
    teacher: Literal["detached", "attached", "ensemble"] = "detached"
    # soft_mtp: the fraction ρ retained, overall or per depth.
    residual: float | tuple[float, ...] = 0.0
    depth_weights: tuple[float, ...] = ()  # Relative. Empty: equal, or dspark's decay.
    weight_schedule: Schedule = ()
    residual_schedule: Schedule = ()
    # dspark: the blocks per sequence, and the weights of a row's terms.
    anchors: int = 512
    cross_entropy_weight: float = 0.1
    l1_weight: float = 0.9
    kl_weight: float = 0.0
    confidence_weight: float = 1.0
    z_loss: float = 0.0  # The weight of each depth's squared log-normalizer.
    loss_fn: str = ""  # "module:function", which training calls instead of `mtp_loss`.

    @property
    def has_distillation(self) -> bool:
        """Whether the loss includes an explicit divergence from a teacher."""
        return self.name in ("kl_mtp", "mtp_d")

    @property
    def ignored_settings(self) -> list[str]:
        """The fields that have non-default values but belong to another objective."""
        fields = {
            "mtp_d": ("alpha", "beta", "top_n"),
            "dspark": (
                "anchors",
                "cross_entropy_weight",
                "l1_weight",
                "kl_weight",
                "confidence_weight",
            ),
        }
        used = fields.get(self.name, ("weight",))
        names = [name for name in sum(fields.values(), ("weight",)) if name not in used]
        return [name for name in names if getattr(self, name) != getattr(Objective, name)]

    @property
    def residuals(self) -> tuple[float, ...]:
        return (self.residual,) if isinstance(self.residual, int | float) else tuple(self.residual)

    def check(self) -> None:
        self.check_minimum(0, "weight", "alpha", "beta", "top_n")
        self.check_minimum(0, "cross_entropy_weight", "l1_weight", "kl_weight", "confidence_weight")
        self.check_minimum(0, "z_loss")
        self.check_minimum(1, "anchors")
        self.check_reference("loss_fn")
        if self.name == "dspark":
            for name in ("weight_schedule", "z_loss", "loss_fn"):
                self.check_field(name, not getattr(self, name), "unset for dspark")
        self.check_field(
            "residual", all(0 <= fraction <= 1 for fraction in self.residuals), "from 0 to 1"
        )
        if self.name != "soft_mtp":
            self.check_field(
                "residual", not any(self.residuals), "0 unless the objective is soft_mtp"
            )
        if not self.has_distillation:
            exception = "unless the objective is kl_mtp or mtp_d"
            self.check_field("divergence", self.divergence == "kl", f"kl {exception}")
            self.check_field("teacher", self.teacher == "detached", f"detached {exception}")
        if weights := self.depth_weights:
            is_valid = min(weights) >= 0 and 0 < sum(weights) < math.inf
            self.check_field("depth_weights", is_valid, "non-negative and not all zero")
        for name in ("weight_schedule", "residual_schedule"):
            knots = getattr(self, name)
            in_range = all(
                0 <= progress <= 1 and 0 <= factor < math.inf for progress, factor in knots
            )
            ordered = all(
                previous_knot[0] <= next_knot[0]
                for previous_knot, next_knot in itertools.pairwise(knots)
            )
            self.check_field(
                name, in_range and ordered, "(fraction of the run, factor) pairs in order"
            )
        has_scaled_residual = any(self.residuals) or not self.residual_schedule
        self.check_field(
            "residual", has_scaled_residual, "above 0 for residual_schedule to scale it"
        )

    def check_depth(self, depth: int) -> None:
        per_depth = f"one value for each of the {depth} depths"
        self.check_field("depth_weights", len(self.depth_weights) in (0, depth), per_depth)
        self.check_field(
            "residual", len(self.residuals) in (1, depth), f"one value, or {per_depth}"
        )


@dataclasses.dataclass(frozen=True)
class OptimizerConfig(ConfigBase):
    prefix = "optimizer."

    name: Literal["muon", "adamw"] = "muon"
    learning_rate: float = 2e-3
    final_learning_rate: float = 1e-5
    schedule: Literal["cosine", "wsd", "linear", "constant"] = "cosine"
    # Below 1, these are fractions of the run, and otherwise numbers of steps.
    warmup: float = 1 / 30
    decay: float = 0.2  # wsd's final phase.
    weight_decay: float = 0.1
    clip_norm: float = 1.0  # 0 turns clipping off.
    b1: float = 0.9
    b2: float = 0.95
    momentum: float = 0.95
    coefficients: Coefficients = "paper"
    # "module:function", which takes the schedule and returns an optax transformation.
    optimizer_fn: str = ""

    def check(self) -> None:
        self.check_minimum(0, "learning_rate", "final_learning_rate", "weight_decay", "clip_norm")
        self.check_reference("optimizer_fn")
        for name in ("warmup", "decay"):
            value = getattr(self, name)
            self.check_field(
                name,
                0 <= value < 1 or (1 <= value < math.inf and value == int(value)),
                "a fraction of steps from 0 to below 1, or an integer number of steps",
            )
        for name in ("b1", "b2", "momentum"):
            self.check_field(name, 0 <= getattr(self, name) < 1, "at least 0 and below 1")


@dataclasses.dataclass(frozen=True)
class DataConfig(ConfigBase):
    prefix = "data."

    train: tuple[str, ...] = ()  # Here and in `validation`, an entry may be NAME=PATH.
    validation: tuple[str, ...] = ()  # Empty: hold out part of `train`.
    weights: tuple[float, ...] = ()  # Sampling weights for the entries of `train`. Empty: by size.
    holdout: float = 0.01
    text_field: str = ""  # Empty: infer each record's kind from its fields.
    prompt_field: str = "prompt"
    completion_field: str = "completion"
    prompt_template: str = "{prompt}"
    chat_template: str = ""  # One of the tokenizer's by name, or a Jinja file. Empty: its default.
    chat_template_kwargs: str = ""  # A JSON object of variables for the template.
    own_tokens: int = 0  # Train on this many tokens that `init_from` generates from the prompts.
    tokenizer: str = "openai-community/gpt2"
    # Of .bin files without a header. auto: uint16, and an error if a file looks otherwise.
    token_dtype: Literal["auto", "uint8", "uint16", "uint32", "int32", "int64"] = "auto"
    max_tokens: int = 0  # 0: all of a local corpus, and what the run needs of a remote one.
    document_masking: bool = False
    cache: str = ""  # The token store cache. Empty: the user's cache directory.

    def check(self) -> None:
        self.check_minimum(0, "max_tokens", "own_tokens")
        is_valid = len(self.weights) == len(self.train) and all(
            0 < w < math.inf for w in self.weights
        )
        self.check_field(
            "weights", is_valid or not self.weights, "one positive number for each of data.train"
        )
        has_placeholder = any(match[2] for match in PLACEHOLDER.finditer(self.prompt_template))
        self.check_field(
            "prompt_template", has_placeholder, "text with {prompt} or another {field}"
        )
        self.check_field(
            "chat_template_kwargs",
            _is_json_object(self.chat_template_kwargs or "{}"),
            """a JSON object, such as {"enable_thinking": false}""",
        )
        self.check_field("holdout", 0 <= self.holdout <= 0.5, "from 0 to 0.5")


@dataclasses.dataclass(frozen=True)
class EvaluationConfig(ConfigBase):
    """Decoding and lm-eval tasks during a run."""

    prefix = "evaluation."

    every: int = 0  # Steps between evaluations. 0: only the last step.
    prompts: tuple[str, ...] = ()  # Files whose prompts measure acceptance.
    chat: bool = False
    max_tokens: int = 64
    temperature: float = 0.0
    tasks: tuple[str, ...] = ()
    task_data: tuple[str, ...] = ()  # TASK=PATH pairs.
    limit: int = 0  # Prompts per file, and examples per task. 0: all.

    @property
    def is_enabled(self) -> bool:
        return bool(self.prompts or self.tasks)

    def check(self) -> None:
        self.check_minimum(0, "every", "temperature", "limit")
        self.check_minimum(3, "max_tokens")
        is_valid = all("=" in pair for pair in self.task_data)
        self.check_field("task_data", is_valid, "TASK=PATH pairs")
        self.check_field(
            "tasks", bool(self.tasks) or not self.task_data, "set with evaluation.task_data"
        )


@dataclasses.dataclass(frozen=True)
class MeshConfig(ConfigBase):
    """The size of each mesh axis. One may be -1, which is inferred from the device count."""

    prefix = "mesh."

    data: int = 1
    fsdp: int = -1
    expert: int = 1
    context: int = 1
    tensor: int = 1

    def check(self) -> None:
        for name, size in dataclasses.asdict(self).items():
            self.check_field(
                name, size == -1 or size >= 1, "positive, or -1 for the remaining devices"
            )

    def resolve_sizes(self, device_count: int, slice_count: int = 1) -> dict[str, int]:
        """Resolves -1. The data axis spans slices, whose links are slow, so `data=1` means one per
        slice.
        """
        sizes = dataclasses.asdict(self) | ({"data": slice_count} if self.data == 1 else {})
        description = " × ".join(f"mesh.{name}={size}" for name, size in sizes.items() if size != 1)
        require(list(sizes.values()).count(-1) <= 1, f"{description}: only one axis may be -1.")
        fixed_product = abs(math.prod(sizes.values()))
        sizes = {
            name: device_count // fixed_product if size == -1 else size
            for name, size in sizes.items()
        }
        nearest_products = sorted(
            list_divisors(device_count), key=lambda size: abs(size - fixed_product)
        )[:2]
        require(
            math.prod(sizes.values()) == device_count,
            f"{description or 'The mesh'} does not fit the {device_count} device(s). The product "
            "must equal that or, beside an axis of -1, divide it: the nearest are "
            f"{' and '.join(map(str, nearest_products))}.",
        )
        require(
            sizes["data"] % slice_count == 0,
            f"mesh.data must be a multiple of the {slice_count} slices.",
        )
        return sizes


@dataclasses.dataclass(frozen=True)
class Config(ConfigBase):
    seed: int = 0
    steps: int = 1000
    batch_size: int = 256  # Sequences in the global batch.
    seq_len: int = 2048
    accumulate: int = 0  # Micro-batches per step. 0: the fewest that fit in memory.
    log_every: int = 10
    checkpoint_every: int = 1000  # The last step is always saved.
    keep_checkpoints: int = 3
    keep_every: int = 0  # Checkpoints at its multiples are never deleted. 0 disables it.
    validate_every: int = 1000  # 0 turns validation off.
    validation_batches: int = 4
    profile_steps: int = 0  # Steps to record in a profiler trace. 0 disables profiling.
    kernel: Kernel = "auto"
    deterministic: bool = False  # On GPUs: no atomics and no autotuning, so results are bit-exact.
    init_from: str = ""
    resume_from: str = ""  # Another run's checkpoint, to continue with its optimizer and batches.
    init_drafter: str = ""  # A DSpark or DFlash checkpoint for `init_from`, to fine-tune.
    init_heads: Literal["random", "gain", "last_block"] = "random"  # For new heads on `init_from`.
    freeze: tuple[str, ...] = ()
    # Of the trunk's frozen parameters. auto: as `init_from` stores them, or else float32.
    frozen_dtype: Literal["auto", "float32", "bfloat16", "float16"] = "auto"
    sample_prompt: str = ""  # A prompt to generate from once training ends.
    name: str = ""  # A label for reports and Weights & Biases. Empty: the workdir's name.
    wandb_project: str = ""  # Empty: do not log to Weights & Biases.
    model: ModelConfig = ModelConfig()
    objective: Objective = Objective()
    optimizer: OptimizerConfig = OptimizerConfig()
    data: DataConfig = DataConfig()
    evaluation: EvaluationConfig = EvaluationConfig()
    mesh: MeshConfig = MeshConfig()
    custom: dict[str, Any] = dataclasses.field(default_factory=dict)  # For the user's own code.

    def __post_init__(self) -> None:
        object.__setattr__(self, "custom", CustomSettings(self.custom))
        super().__post_init__()

    @property
    def user_code(self) -> dict[str, str]:
        """The "module:name" of each field that names code."""
        references = {
            "objective.loss_fn": self.objective.loss_fn,
            "optimizer.optimizer_fn": self.optimizer.optimizer_fn,
            "model.custom_drafter": self.trained_model.custom_drafter,
        }
        return {field: reference for field, reference in references.items() if reference}

    @property
    def tokens_per_step(self) -> int:
        return self.batch_size * self.seq_len

    @property
    def trained_model(self) -> ModelConfig:
        """`model` with its context length, and without heads that would be left untrained."""
        heads = HeadsConfig(depth=0) if self.objective.name in ("ntp", "dspark") else self.model.mtp
        context_length = max(self.model.context_length, self.seq_len)
        model = dataclasses.replace(self.model, mtp=heads, context_length=context_length)
        return (
            add_custom_settings(model, self.custom) if heads.depth else remove_custom_drafter(model)
        )

    def check(self) -> None:
        self.check_minimum(1, "steps", "batch_size", "seq_len", "log_every")
        self.check_minimum(1, "checkpoint_every", "keep_checkpoints", "validation_batches")
        self.check_minimum(0, "accumulate", "validate_every")
        self.check_minimum(0, "profile_steps", "keep_every")
        self.evaluation.check_field(
            "prompts",
            not self.evaluation.prompts or self.objective.name != "ntp",
            "empty with objective.name=ntp, which has no drafts",
        )
        self.check_field("seed", 0 <= self.seed < 2**32, "from 0 to 2**32 - 1")
        self.data.check_field(
            "own_tokens", bool(self.init_from) or not self.data.own_tokens, "0 without init_from"
        )
        self.model.check_sequence_length(self.seq_len, "seq_len")
        self.check_multiple("batch_size", self.accumulate or 1, "accumulate")
        is_dspark = self.objective.name == "dspark"
        self.model.drafter.check_field(
            "layers",
            bool(self.model.drafter.layers) == is_dspark,
            "at least 1 with objective.name=dspark, and otherwise 0",
        )
        self.check_field(
            "init_drafter",
            not self.init_drafter or (is_dspark and bool(self.init_from)),
            "empty without init_from and objective.name=dspark",
        )
        if is_dspark:
            self.check_field("freeze", "trunk" in self.freeze, "trunk with objective.name=dspark")
            self.check_minimum(self.model.draft_depth + 1, "seq_len")
            if not self.init_drafter:  # Otherwise the checkpoint sets the block size.
                self.objective.check_depth(self.model.draft_depth)
        elif self.objective.name != "ntp":
            depth = self.model.mtp.depth
            self.model.mtp.check_field(
                "depth", depth > 0, "at least 1 unless objective.name is ntp"
            )
            self.check_field(
                "seq_len", self.seq_len > depth, f"more than model.mtp.depth ({depth})"
            )
            self.objective.check_depth(depth)


def flatten_config(settings: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    """Flattens nested fields to one level with dotted names."""
    flat: dict[str, Any] = {}
    for name, value in settings.items():
        is_section = isinstance(value, Mapping)
        flat |= flatten_config(value, f"{prefix}{name}.") if is_section else {prefix + name: value}
    return flat


def diff_configs(old: Config, new: Config, ignored: tuple[str, ...] = ()) -> list[str]:
    """One line for each field that differs, unless its name starts with an `ignored` prefix."""
    old_values, new_values = (flatten_config(dataclasses.asdict(config)) for config in (old, new))
    return [
        f"{name}: stored {old_values.get(name)!r}, requested {new_values.get(name)!r}"
        for name in new_values | old_values
        if old_values.get(name) != new_values.get(name) and not name.startswith(ignored)
    ]
