"""What the installed TRL can be used for. A new release is judged by its behaviour."""

import re
from importlib.util import find_spec
from typing import Any

from trainer_rank.errors import TrainerRankRuntimeSupportError

# The fused call first appeared in this release. Keep it equal to the `trl` extra's bound.
OLDEST = (1, 15)

_CURE = 'Run pip install "trl>={}.{}".'.format(*OLDEST)

# Each trainer, and the methods of TRL's without which some of its passes would leave the budget.
_METHODS_NEEDED = {
    "SFTTrainer": (),
    "DPOTrainer": ("compute_ref_log_probs",),
    "KTOTrainer": ("compute_ref_log_probs",),
    "GRPOTrainer": ("_get_per_token_logps_and_entropies",),
    "RLOOTrainer": ("_get_per_token_logps_and_entropies",),
    "RewardTrainer": (),
}


def check_version() -> None:
    """Raises if TRL is absent or too old."""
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


def check_trainer(name: str) -> None:
    """Raises if the installed TRL lacks something that our trainer of this name needs."""
    import trl

    if (lacking := _lacking(name)) is not None:
        raise TrainerRankRuntimeSupportError(
            f"TRL {trl.__version__} has no {lacking}, which trainer_rank's {name} needs. Use the "
            "stock trainer, an earlier TRL or a newer trainer_rank."
        )


def stock_trainer(name: str) -> Any:
    """TRL's class, to derive ours from. If it has gone, the others must still be importable."""
    import trl

    return getattr(trl, name, object)


def status() -> str:
    """One line for `trainer-rank doctor`. It raises if TRL is too old, or fails to import."""
    if find_spec("trl") is None:
        return "not installed"
    check_version()
    import trl

    refused = [
        f"{name} is refused, as there is no {lacking}"
        for name in _METHODS_NEEDED
        if (lacking := _lacking(name)) is not None
    ]
    return "; ".join([trl.__version__, *(refused or ["all six trainers are available"])])


def _lacking(name: str) -> str | None:
    import trl

    if not hasattr(trl, name):
        return name
    absent = (one for one in _METHODS_NEEDED[name] if not hasattr(getattr(trl, name), one))
    return next((f"{name}.{method}" for method in absent), None)
