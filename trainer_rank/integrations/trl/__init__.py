"""TRL's trainers, with every pass of the model inside a memory budget.

    from trainer_rank.integrations.trl import GRPOConfig, GRPOTrainer

The trainers are subclasses of TRL's that also take `memory_budget` and `rank_options`. The configs
are TRL's own. `base.py` explains how the two libraries meet.

A name is imported when it is first used, as in TRL, so this module imports without TRL.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from trainer_rank.integrations.trl.versions import check_trainer, check_version

if TYPE_CHECKING:
    from trl import DPOConfig, GRPOConfig, KTOConfig, RewardConfig, RLOOConfig, SFTConfig

    from trainer_rank.integrations.trl.online import GRPOTrainer, RLOOTrainer
    from trainer_rank.integrations.trl.preference import DPOTrainer, KTOTrainer
    from trainer_rank.integrations.trl.reward import RewardTrainer
    from trainer_rank.integrations.trl.sft import SFTTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "GRPOConfig",
    "GRPOTrainer",
    "KTOConfig",
    "KTOTrainer",
    "RLOOConfig",
    "RLOOTrainer",
    "RewardConfig",
    "RewardTrainer",
    "SFTConfig",
    "SFTTrainer",
]

_MODULE_OF_TRAINER = {
    "DPOTrainer": "preference",
    "GRPOTrainer": "online",
    "KTOTrainer": "preference",
    "RLOOTrainer": "online",
    "RewardTrainer": "reward",
    "SFTTrainer": "sft",
}


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    check_version()
    if name not in _MODULE_OF_TRAINER:
        return getattr(import_module("trl"), name)
    check_trainer(name)
    return getattr(import_module(f"{__name__}.{_MODULE_OF_TRAINER[name]}"), name)
