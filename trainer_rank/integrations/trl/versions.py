"""The releases of TRL that the trainers are known to work with."""

import re

from trainer_rank.errors import TrainerRankRuntimeSupportError

# The fused call first appeared in the oldest. Keep these equal to the `trl` extra's range.
OLDEST, NEWEST = (1, 15), (1, 20)

_CURE = 'Run pip install "trl>={}.{},<{}.{}".'.format(*OLDEST, NEWEST[0], NEWEST[1] + 1)


def check_version() -> None:
    """Raises unless a supported TRL is installed."""
    try:
        import trl
    except ModuleNotFoundError as error:
        if error.name != "trl":
            raise
        raise ModuleNotFoundError(f"These trainers need TRL. {_CURE}", name="trl") from None
    release = tuple(map(int, re.findall(r"\d+", trl.__version__)[:2]))
    if not OLDEST <= release <= NEWEST:
        raise TrainerRankRuntimeSupportError(
            "trainer_rank supports TRL {}.{} to {}.{}; ".format(*OLDEST, *NEWEST)
            + f"found {trl.__version__}. {_CURE}"
        )
