"""The `forward` that TRL's `add_fused_lm_head` gives a model.

TRL keeps that function's arguments, and the model's earlier `forward`, only in a closure. This is
the one module that looks into it.
"""

import inspect
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import CellType, MethodType
from typing import Any, Self

from trl.trainer import utils

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.requests import STATISTICS
from trainer_rank.utils.cleanup import Undo

_EARLIER_FORWARD = "original_forward"


@dataclass(frozen=True)
class HeadSettings:
    """What a trainer passed to `add_fused_lm_head`, under the same names.

    The trainer's attributes would not do: TRL's head keeps its temperature when they change.
    """

    temperature: float
    cast_lm_head_to_fp32: bool
    outputs: tuple[str, ...]

    @classmethod
    def of(cls, model: Any) -> Self:
        """Raises if the head has a setting whose effect would be lost."""
        cells = _closure(model)
        if missing := [name for name in _SETTINGS if name not in cells]:
            raise TrainerRankRuntimeSupportError(
                f"{type(_base(model)).__name__} was called with fused_lm_head=True, but its "
                f"forward does not have the {', '.join(missing)} of TRL's add_fused_lm_head(). Do "
                "not replace it after the trainer is built. If you have not, this release of TRL "
                "needs a newer trainer_rank."
            )
        for name, default in _further_settings().items():
            if name in cells and cells[name].cell_contents != default:
                raise TrainerRankRuntimeSupportError(
                    f"TRL's fused head has {name}={cells[name].cell_contents!r}, which "
                    "trainer_rank does not know and will not ignore. Use the stock trainer."
                )
        return cls(**{name: cells[name].cell_contents for name in _SETTINGS})

    def __post_init__(self) -> None:
        if unknown := sorted(set(self.outputs) - {"log_probs", "entropy", *STATISTICS}):
            raise TrainerRankRuntimeSupportError(
                f"TRL's fused head is set to return {', '.join(unknown)}, which trainer_rank does "
                "not compute. Use the stock trainer."
            )


_SETTINGS = tuple(inspect.signature(HeadSettings).parameters)


@contextmanager
def running_own_forward(model: Any) -> Iterator[None]:
    """Inside the block, TRL's `forward` passes plain calls on to that of the model's class.

    The fused call goes straight to the backbone, and we answer it with plain calls. Those would
    run whatever was the model's `forward` before: in a deep copy that is the original model, and
    after an earlier trainer it may have that one's autocast.
    """
    cell = _closure(model).get(_EARLIER_FORWARD, CellType(None))
    base, earlier = _base(model), cell.cell_contents
    with Undo(lambda: setattr(cell, "cell_contents", earlier)):
        cell.cell_contents = MethodType(type(base).forward, base)
        yield


def _base(model: Any) -> Any:
    return getattr(model, "get_base_model", lambda: model)()


def _closure(model: Any) -> dict[str, CellType]:
    """The variables of the latest `forward` that TRL gave the model. None if it has no such."""
    function = vars(_base(model)).get("forward")
    while function is not None:  # accelerate may have wrapped it
        if inspect.isfunction(plain := getattr(function, "__func__", function)):
            cells = dict(zip(plain.__code__.co_freevars, plain.__closure__ or (), strict=True))
            if not cells.keys().isdisjoint(_SETTINGS):
                return cells
        function = getattr(function, "__wrapped__", None)
    return {}


def _further_settings() -> dict[str, object]:
    """The defaults of the arguments that a newer `add_fused_lm_head` has gained."""
    function = getattr(utils, "add_fused_lm_head", lambda model: None)
    _model, *settings = inspect.signature(function).parameters.values()
    return {one.name: one.default for one in settings if one.name not in _SETTINGS}
