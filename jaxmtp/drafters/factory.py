"""Selects a model's drafter."""

from jaxmtp.config.model import ModelConfig
from jaxmtp.config.user_code import import_reference
from jaxmtp.drafters.api import Drafter
from jaxmtp.drafters.block import BlockDrafter
from jaxmtp.drafters.heads import HeadsDrafter
from jaxmtp.errors import require


def create_drafter(config: ModelConfig) -> Drafter:
    if config.custom_drafter:
        drafter_class = import_reference(config.custom_drafter, "model.custom_drafter")
        require(
            isinstance(drafter_class, type) and issubclass(drafter_class, Drafter),
            f"model.custom_drafter={config.custom_drafter} must be a subclass of jaxmtp.Drafter.",
        )
        return drafter_class(config)
    return BlockDrafter(config) if config.drafter.layers else HeadsDrafter(config)
