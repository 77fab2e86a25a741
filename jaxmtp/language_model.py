"""A network's weights together with its config and tokenizer, as one callable pytree."""

import dataclasses
import functools
import operator
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import struct
from jax.typing import ArrayLike
from jaxtyping import Array, Float, PRNGKeyArray

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.schema import DataConfig
from jaxmtp.data.tokenizer import Tokenizer
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.drafters.network import run_trunk
from jaxmtp.errors import UserError, require
from jaxmtp.model.inference import InferenceParams
from jaxmtp.model.parameters import ModelParameters
from jaxmtp.model.parameters import get_param_dtype as get_param_dtype
from jaxmtp.model.weights import Params as Params
from jaxmtp.model.weights import WeightFormat, convert_params
from jaxmtp.parallel import sharding


class _DecodingCopy(NamedTuple):
    weights: InferenceParams
    # The shardings to restore `params` with or, if the model still has `params`, their leaves.
    source: Any


class Model(struct.PyTreeNode):
    """A pytree whose leaves are the parameters, so `jax.grad` and optax work on it directly.

    Decoding replaces `params` with the same values in its own layout, so that the device holds one
    copy. Reading `params` converts them back.
    """

    params: Params
    config: ModelConfig = struct.field(pytree_node=False)
    tokenizer: Tokenizer | None = struct.field(pytree_node=False, default=None)
    # How often each id occurs in its training text.
    token_counts: tuple[int, ...] = struct.field(pytree_node=False, default=(), repr=False)
    # The directory that it was loaded from or trained in. Empty for a model created in memory.
    source: str = struct.field(pytree_node=False, default="", repr=False)
    # The settings with which its run read records. Evaluation reads files the same way.
    data_config: DataConfig = struct.field(pytree_node=False, default=DataConfig(), repr=False)
    # Its name on the hub, if `source` is a download.
    hub_name: str = struct.field(pytree_node=False, default="", repr=False)

    @classmethod
    def create(cls, config: ModelConfig, seed: int = 0) -> "Model":
        """A model with random weights."""
        config.check_drafter()
        config.mtp.check_field(
            "depth", not (config.drafter.layers and config.mtp.depth), "0 with a block drafter"
        )
        return cls(init_params(config, jax.random.key(seed)), config)

    if not TYPE_CHECKING:  # Otherwise a type checker would accept any attribute.

        def __getattr__(self, name: str) -> Any:
            if name != "params" or "_decoding_copy" not in vars(self):
                raise AttributeError(f"'Model' object has no attribute {name!r}")
            weights, shardings = vars(self)["_decoding_copy"]
            with jax.core.eval_context():  # A jitted function may close over the model.
                vars(self)["params"] = jax.device_put(weights.restore_params(), shardings)
            del vars(self)["_decoding_copy"]
            return self.params

    def get_inference_params(self) -> InferenceParams | None:
        """What `set_inference_params` stored, unless `params` have changed since."""
        if (copy := vars(self).get("_decoding_copy")) is None:
            return None
        if "params" not in vars(self):
            return copy.weights
        is_current = all(map(operator.is_, jax.tree.leaves(self.params), copy.source))
        return copy.weights if is_current else None

    def set_inference_params(self, weights: InferenceParams) -> None:
        """Stores `weights`, and releases `params` if their values can be restored from them.

        `params` may be `ShapeDtypeStruct`s, for a model that is loaded straight into that layout.
        """
        is_lossless = all(
            hasattr(leaf, "sharding") and leaf.dtype == get_param_dtype(path, weights.dtype)
            for path, leaf in jax.tree.leaves_with_path(self.params)
        )
        get_source = sharding.get_shardings if is_lossless else jax.tree.leaves
        vars(self)["_decoding_copy"] = _DecodingCopy(weights, get_source(self.params))
        if is_lossless:
            del vars(self)["params"]

    @property
    def readout(self) -> Float[Array, "V D"]:
        return get_readout(self.config, self.params)

    @property
    def token_count(self) -> int:
        """How many of the readout's rows are tokens. The rest are padding."""
        rows = self.config.vocab_size
        return min(rows, self.tokenizer.vocab_size) if self.tokenizer else rows

    @property
    def stop_tokens(self) -> tuple[int, ...]:
        end_of_text = [self.tokenizer.end_of_text_id] if self.tokenizer else []
        return tuple(dict.fromkeys([*end_of_text, *self.config.stop_tokens]))

    def require_tokenizer(self) -> Tokenizer:
        if self.tokenizer is None:
            raise UserError("The model has no tokenizer, so it cannot read text.")
        return self.tokenizer

    def resolve_seq_len(self, seq_len: int | None, default: int = 2048) -> int:
        """Returns `seq_len` or, if it is None, `default` limited to the context length."""
        context_length = self.config.context_length
        length = min(default, context_length or default) if seq_len is None else seq_len
        require(
            1 <= length <= (context_length or length),
            f"seq_len must be from 1 to the model's context length of {context_length:,}, not "
            f"{length:,}.",
        )
        return length

    def replace_depth(self, depth: int) -> "Model":
        """Returns the model with `depth` MTP depths, to run outside a mesh. Extra depths reuse its
        modules.
        """
        config = create_drafter(self.config).replace_depth(depth)
        # Attention kernels need `shard_map`, and so a mesh, to run on sharded arrays.
        attention = "auto" if len(jnp.asarray(self.readout).devices()) == 1 else "xla"
        changes: dict[str, Any] = {"attention": attention}
        return self.replace(config=dataclasses.replace(config, **changes))

    def __call__(
        self, inputs: ArrayLike, segment_ids: ArrayLike | None = None
    ) -> Float[Array, "K+1 B T D"]:
        """Every depth's state after its final norm, for token ids of shape [B, T].

        `states[k, b, t]` predicts the token after `inputs[b, t]`, for every k. It is zero in the
        first k positions of a document. A document is a run of equal `segment_ids`, or a whole row.
        A block drafter adds no depth, so K is 0.
        """
        inputs = jnp.asarray(inputs)
        require(
            inputs.ndim == 2 and inputs.size and jnp.issubdtype(inputs.dtype, jnp.integer),
            f"Expected token ids of shape [batch, length], not {inputs.dtype}{list(inputs.shape)}.",
        )
        self.config.check_sequence_length(inputs.shape[1], "The length of inputs")
        if not isinstance(inputs, jax.core.Tracer) and inputs.is_fully_addressable:
            check_token_ids(np.asarray(inputs), self.config.vocab_size)
        if segment_ids is not None:
            segment_ids = jnp.asarray(segment_ids)
            require(segment_ids.shape == inputs.shape, "segment_ids must have the inputs' shape.")
        return _apply_model(self.config, self.params, inputs, segment_ids)


def get_readout(config: ModelConfig, params: Params) -> Float[Array, "V D"]:
    return params["embedding" if config.tied_readout else "readout"]


def check_token_ids(ids: np.ndarray, vocab_size: int) -> None:
    invalid_ids = ids[(ids < 0) | (ids >= vocab_size)]
    require(
        not invalid_ids.size,
        f"Token ids {invalid_ids[:5]} are outside model.vocab_size={vocab_size}.",
    )


@functools.partial(jax.jit, static_argnums=0)
def _apply_model(
    config: ModelConfig, params: Params, inputs: Array, segment_ids: Array | None
) -> Any:
    weight_format = WeightFormat.from_config(config)
    weights = convert_params(config, weight_format, params)
    trunk = run_trunk(config, weight_format, weights, inputs, segment_ids)
    return create_drafter(config).compute_states(weights, trunk)


@functools.partial(jax.jit, static_argnums=0)
def init_params(config: ModelConfig, key: PRNGKeyArray) -> Params:
    """Random f32 weights. The trunk's depend on the key alone, whatever heads are attached."""
    params = dict(ModelParameters(config).init(key)["params"])
    if config.custom_drafter:
        params[sharding.CUSTOM_DRAFTER] = create_drafter(config).init_params(key)
    return params


@functools.cache
def get_param_shapes(config: ModelConfig) -> Params:
    """The weights' tree, with a `ShapeDtypeStruct` for each. Allocates nothing."""
    return jax.eval_shape(lambda: init_params(config, jax.random.key(0)))
