"""TRL's trainers, with every pass of the model inside a memory budget.

    from trainer_rank.integrations.trl import GRPOConfig, GRPOTrainer

The trainers are subclasses of TRL's that also take `memory_budget` and `rank_options`. Any other
name is TRL's own, except that a trainer which we lack raises. `base.py` explains how the two
libraries meet, and `commands.py` runs TRL's command line. A name is imported when it is first used,
as in TRL, so this module imports without TRL. A new release is judged by what it has and does, and
not by its number.

To add a trainer:

1. Derive it from `TrlTrainer` and TRL's class: in `online.py` if it scores groups of samples,
   and in `offline.py` if its data is fixed. One that samples derives from `SamplingTrainer`.
   `TrlTrainer` says what it may have to override.
2. Name it in this file: in `TRAINERS`, and with its config in `__all__` and the imports. The line
   of `status` says how many there are.
3. If it calls a model in a way that `calls.py` cannot read, add a `ModelCall` there.
4. Add it to `NAMES` in `tests/trl/trainers.py`, to be compared with the stock trainer. It gets
   a command of its own, which needs an entry in `KINDS` in `tests/cli/test_training.py`.
"""

import re
from importlib import import_module
from importlib.util import find_spec
from typing import TYPE_CHECKING, Any

from trainer_rank.errors import TrainerRankRuntimeSupportError

if TYPE_CHECKING:
    from trl import (
        DistillationConfig,
        DPOConfig,
        GRPOConfig,
        KTOConfig,
        RewardConfig,
        RLOOConfig,
        SFTConfig,
    )

    from trainer_rank.integrations.trl.distillation import DistillationTrainer
    from trainer_rank.integrations.trl.offline import (
        DPOTrainer,
        KTOTrainer,
        RewardTrainer,
        SFTTrainer,
    )
    from trainer_rank.integrations.trl.online import GRPOTrainer, RLOOTrainer

__all__ = [
    "DPOConfig",
    "DPOTrainer",
    "DistillationConfig",
    "DistillationTrainer",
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

_SAMPLE = "_generate_single_turn"
_ONLINE_METHODS = [_SAMPLE, "_calculate_rewards", "_get_per_token_logps_and_entropies"]

# Each trainer's module, and the methods of TRL's without which a pass would leave the budget.
TRAINERS: dict[str, tuple[str, list[str]]] = {
    "SFTTrainer": ("offline", []),
    "DPOTrainer": ("offline", ["compute_ref_log_probs"]),
    "KTOTrainer": ("offline", ["compute_ref_log_probs"]),
    "GRPOTrainer": ("online", _ONLINE_METHODS),
    "RLOOTrainer": ("online", _ONLINE_METHODS),
    "RewardTrainer": ("offline", []),
    "DistillationTrainer": ("distillation", [_SAMPLE, "_compute_loss", "_get_last_hidden_state"]),
}

# The fused call first appeared in this release. Keep it equal to the `trl` extra's bound.
OLDEST = (1, 15)

_CURE = 'Run pip install "trl>={}.{}".'.format(*OLDEST)


def __getattr__(name: str) -> Any:
    # Python asks for private names, and for a module of this package before it imports that.
    if (name.startswith("_") and name != "__version__") or find_spec(f"{__name__}.{name}"):
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    trl = import_trl()
    if name not in TRAINERS:
        if name.endswith("Trainer") and name in dir(trl):
            raise TrainerRankRuntimeSupportError(
                f"trainer_rank has no {name}; it has {', '.join(TRAINERS)}. Import {name} from "
                "trl to use it without a memory budget."
            )
        return getattr(__import__("trl", fromlist=[name]), name)  # as `from trl import name`
    lacking = _lacking(trl, name)
    if lacking is not None:
        raise TrainerRankRuntimeSupportError(
            f"TRL {trl.__version__} has no {lacking}, which trainer_rank's {name} needs. Use the "
            "stock trainer, an earlier TRL or a newer trainer_rank."
        )
    module, _ = TRAINERS[name]
    return getattr(import_module(f"{__name__}.{module}"), name)


def status() -> str:
    """One line for `trainer-rank doctor`. It raises if TRL is too old, or fails to import."""
    if find_spec("trl") is None:
        return "not installed"
    trl = import_trl()
    refused = []
    for name in TRAINERS:
        lacking = _lacking(trl, name)
        if lacking is not None:
            refused.append(f"{name} is refused, as there is no {lacking}")
    return "; ".join([trl.__version__, *(refused or ["all seven trainers are available"])])


def import_trl() -> Any:
    """Returns TRL, and raises if it is absent or too old."""
    try:
        import trl
    except ModuleNotFoundError as error:
        if error.name != "trl":
            raise
        raise ModuleNotFoundError(f"These trainers need TRL. {_CURE}", name="trl") from None
    release = tuple(map(int, re.findall(r"\d+", trl.__version__)[:2]))
    if release < OLDEST:
        raise TrainerRankRuntimeSupportError(
            "trainer_rank needs TRL {}.{} or later; ".format(*OLDEST)
            + f"found {trl.__version__}. {_CURE}"
        )
    return trl


def _lacking(trl: Any, name: str) -> str | None:
    """The first thing that our trainer of this name needs, and that the installed TRL lacks."""
    if not hasattr(trl, name):
        return name
    _, methods = TRAINERS[name]
    for method in methods:
        if not hasattr(getattr(trl, name), method):
            return f"{name}.{method}"
    return None
