"""Whether the installed TRL can be used. A new release is judged by its behaviour."""

import re

from trainer_rank.errors import TrainerRankRuntimeSupportError

# The fused call first appeared in this release. Keep it equal to the `trl` extra's bound.
OLDEST = (1, 15)

_CURE = 'Run pip install "trl>={}.{}".'.format(*OLDEST)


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
