"""Creates a run's initial parameters, from a seed or from the model that `init_from` names."""

import dataclasses
from collections.abc import Callable, Collection
from typing import Any

import jax
import jax.numpy as jnp

from jaxmtp.config.model import ModelConfig, remove_custom_drafter
from jaxmtp.config.schema import Config
from jaxmtp.config.user_code import translate_errors
from jaxmtp.drafters.factory import create_drafter
from jaxmtp.errors import require
from jaxmtp.hf.drafter_servers import check_servable
from jaxmtp.language_model import Params, get_param_shapes, init_params
from jaxmtp.loading import StoredModel, open_model
from jaxmtp.model.freezing import apply_frozen_dtype, get_frozen_trunk_parts
from jaxmtp.model.parameters import get_head_name
from jaxmtp.parallel import sharding
from jaxmtp.training.compilation import get_state_shapes
from jaxmtp.training.step import TrainState, init_train_state


def resolve_init_from(config: Config) -> tuple[Config, StoredModel | None]:
    """The model that `init_from` names, if any, and `config` with that model's trunk.

    It downloads no weights, so `frozen_dtype` is an estimate until they are present.
    """
    if not config.init_from:
        check_servable(config.trained_model)
        return config, None
    source = open_model(config.init_from, config.init_drafter)
    if (reference := config.trained_model.custom_drafter) and reference == source.custom_drafter:
        source = source.attach_drafter(reference)
    # A custom drafter replaces the heads.
    target_config = remove_custom_drafter(config.trained_model).mtp
    source_config = remove_custom_drafter(source.config).mtp
    for name in ("kind", "chaining") if target_config.depth and source_config.depth else ():
        source_value = getattr(source_config, name)
        target_config.check_field(
            name,
            getattr(target_config, name) == source_value,
            f"{source_value}, as in init_from's heads",
        )
    require(
        not target_config.depth or target_config.module_count >= source_config.module_count,
        f"init_from has {source_config.module_count} MTP modules, and model.mtp allows only "
        f"{target_config.module_count}. Raise "
        f"model.mtp.{'modules' if target_config.modules else 'depth'}, or drop "
        "them all with objective.name=ntp.",
    )
    has_new_heads = target_config.depth and not source_config.depth
    copies_last_block = has_new_heads and config.init_heads == "last_block"
    config.check_field(
        "init_heads",
        not (copies_last_block and source.config.experts.count),
        "random or gain, because the heads are dense and init_from's blocks have experts",
    )
    config = apply_base_model_config(config, remove_custom_drafter(source.config))
    config = _resolve_drafter(config, source)
    if source.config.custom_drafter:
        _check_inherited_drafter(config.trained_model, source.config)
    return resolve_frozen_dtype(config, source.estimate_dtype), source


def _check_inherited_drafter(model: ModelConfig, source: ModelConfig) -> None:
    with translate_errors(f"model.custom_drafter={model.custom_drafter}"):
        shapes = [get_param_shapes(config)[sharding.CUSTOM_DRAFTER] for config in (model, source)]
        require(
            shapes[0] == shapes[1],
            "With these settings, its parameters differ in name or shape from init_from's.",
        )


def _resolve_drafter(config: Config, source: StoredModel) -> Config:
    drafter = config.model.drafter
    if drafter.layers and source.config.drafter.layers:
        for name, value in dataclasses.asdict(source.config.drafter).items():
            expected = f"{value}, as in init_from's drafter"
            drafter.check_field(name, getattr(drafter, name) == value, expected)
    elif drafter.layers and drafter.mask_token < 0 and source.tokenizer:
        # Its embedding is trained, unlike a reserved token's, and it is never an anchor.
        drafter = dataclasses.replace(drafter, mask_token=source.tokenizer.end_of_text_id)
        config = dataclasses.replace(
            config, model=dataclasses.replace(config.model, drafter=drafter)
        )
    if drafter.layers:
        config.objective.check_depth(config.model.draft_depth)
    config.model.check_drafter()
    check_servable(config.model)
    return config


def resolve_frozen_dtype(
    config: Config, get_dtype: Callable[[Collection[str]], jnp.dtype]
) -> Config:
    """Resolves `auto` to the narrowest dtype that changes no frozen parameter of the source."""
    frozen = get_frozen_trunk_parts(config)
    if config.frozen_dtype != "auto" or not frozen:
        return config
    changes: dict[str, Any] = {"frozen_dtype": get_dtype(frozen).name}
    return dataclasses.replace(config, **changes)


def apply_base_model_config(config: Config, trunk: ModelConfig) -> Config:
    run_fields = (
        "mtp",
        "custom_drafter",
        "init_std",
        "dtype",
        "quantization",
        "attention",
        "remat",
    )
    overrides = {name: getattr(config.model, name) for name in run_fields}
    overrides["context_length"] = config.model.context_length or trunk.context_length
    overrides["stop_tokens"] = tuple(dict.fromkeys(trunk.stop_tokens + config.model.stop_tokens))
    drafter = config.model.drafter
    if drafter.layers and drafter.mask_token < 0:
        drafter = dataclasses.replace(drafter, mask_token=trunk.drafter.mask_token)
    overrides["drafter"] = trunk.drafter if config.init_drafter else drafter
    balance_weight = config.model.experts.balance_weight
    overrides["experts"] = dataclasses.replace(trunk.experts, balance_weight=balance_weight)
    return dataclasses.replace(config, model=dataclasses.replace(trunk, **overrides))


def create_train_state(config: Config, source: StoredModel | None) -> TrainState:
    params = create_initial_params(config, source)
    init_optimizer = jax.jit(
        lambda params: init_train_state(config, params).optimizer,
        out_shardings=sharding.get_shardings(get_state_shapes(config).optimizer),
    )
    return TrainState(params, init_optimizer(params))


def create_initial_params(config: Config, source: StoredModel | None) -> Params:
    """Sharded weights, in f32 except for the trunk's frozen parts.

    Modules beyond the source's start as cyclic copies of them.
    """
    model = config.trained_model
    targets = get_state_shapes(config).params
    inherited: Params = {}
    if source:
        source_shapes = apply_frozen_dtype(config, get_param_shapes(source.config))
        inherited = source.read_params(sharding.add_shardings(source_shapes))
    # Only these are results of the jitted function, which would copy an inherited part.
    new_targets = {part: targets[part] for part in targets if part not in inherited}

    def create_new_params(inherited: Params) -> Params:
        params = init_params(model, jax.random.key(config.seed))
        depths = range(1, remove_custom_drafter(model).mtp.module_count + 1)
        if source and not source.config.mtp.depth and config.init_heads != "random":
            copied = {"final_norm": inherited["final_norm"]}
            if config.init_heads == "last_block":
                copied["block"] = jax.tree.map(lambda layers: layers[-1], inherited["blocks"])
            params |= {
                get_head_name(model, k): params[get_head_name(model, k)] | copied for k in depths
            }
        elif source and source.config.mtp.depth:
            params |= {
                get_head_name(model, k): inherited[get_head_name(source.config, k)] for k in depths
            }
        if source:
            key = jax.random.key(config.seed)
            params |= create_drafter(model).derive_params(params | inherited, key)
        new_params = {part: params[part] for part in new_targets}
        return jax.tree.map(lambda p, target: p.astype(target.dtype), new_params, new_targets)

    create = jax.jit(create_new_params, out_shardings=sharding.get_shardings(new_targets))
    params = inherited | create(inherited)
    return {part: params[part] for part in targets}
