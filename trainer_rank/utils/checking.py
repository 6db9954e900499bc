"""What all checks of values share: their tolerances, and what an error or a difference means.

The library trusts no kernel and no model. At its first use, each runs on made-up values beside
something that it must equal. Every such check follows the same three rules:

- It may differ by what rounding explains, and `Tolerances` says how much that is.
- An error is a finding about what was tried, unless it is a lack of memory or a warning that the
  user has made an error. Those pass through, so that no verdict is cached for them.
- On the simulated card the check still runs, so an operator that refuses its arguments is found.
  That card computes no values, so they are taken as right.
"""

from collections.abc import Callable
from typing import NamedTuple, TypeVar

import torch

from trainer_rank.utils.cleanup import release_frames
from trainer_rank.utils.device import has_values, is_out_of_memory
from trainer_rank.utils.messages import first_line

T = TypeVar("T")


class Tolerance(NamedTuple):
    """A relative difference that rounding can explain, and that depends on the types in use."""

    least: float
    tf32: float = 0.0  # if float32 may be multiplied in TF32
    sixteen_bits: float = 0.0  # if any of the types is narrower than float32
    roundings: int = 0  # in units of the coarsest type's epsilon

    def of(self, *dtypes: torch.dtype, tf32: bool = False) -> float:
        allowed = [self.least]
        if tf32:
            allowed.append(self.tf32)
        if any(dtype.itemsize < 4 for dtype in dtypes):
            allowed.append(self.sixteen_bits)
        if self.roundings:
            allowed += [self.roundings * torch.finfo(dtype).eps for dtype in dtypes]
        return max(allowed)


class Tolerances:
    """Every check's tolerance. Each is relative, unless it says otherwise."""

    # Kernels. Those for attention and for scans may use TF32, whatever PyTorch's own setting is.
    ATTENTION = Tolerance(0.005, sixteen_bits=0.03)
    HEAD = Tolerance(1e-4, roundings=3)  # for each element. 16 bits may be two roundings off
    HEAD_ABSOLUTE = 1e-5
    SCAN_ON_CUDA = 0.02  # at least. Otherwise a scan has the tolerance of a layer
    VARLEN_SCAN = 0.06  # a lost state changes far more than this, and 16 bits round by less

    # The self-check.
    LAYER = Tolerance(1e-4, tf32=0.02, sixteen_bits=0.05)  # one layer's output, on the same input
    LAYERS_AT_ONE_SHAPE = 0.25  # times LAYER: equal shapes round alike, except inside experts
    TOWER = Tolerance(1e-4, tf32=0.005, sixteen_bits=0.1)  # its images apart, through all layers
    SCALED_GRADIENT = 0.01  # at least. Otherwise it is LAYER
    GRADIENT_BESIDE_OTHERS = 8  # times LAYER, because the whole depth rounds differently there
    # An average or an overwritten value is off by about half. Rounding moves a token to another
    # expert now and then.
    TALLY = 0.25
    EXACT_TALLY = 1e-6
    SAMPLING = 1e-3  # at least, for a forked row's logits against their spread
    LOGITS_PER_LAYER = 2  # and otherwise this many times LAYER
    LOGIT_TRANSFORM = Tolerance(1e-5, roundings=2)  # for each element

    # Work that runs twice. A CPU repeats it exactly, but some GPU kernels add in whatever order
    # their threads finish. In a model that can change an expert's choice, so only a gross
    # difference is an error there.
    REPLAY_ON_CPU, REPLAY_ON_CUDA = 1e-5, 0.1
    REPLAY_IN_ANOTHER_PLAN = 0.02  # of log-probs, which 16 bits then round otherwise
    REPEATED_ROWS = Tolerance(1e-4, roundings=4)  # `map_logits` in backward, or a head's replicas

    # The function of `map_logits`, when the rows beside a row change. Another number of rows may be
    # rounded differently, so only large changes count there.
    ROWS_SWAPPED, ROWS_COUNTED = 0.02, 0.2
    ROWS_COUNTED_ABSOLUTE = Tolerance(1e-3, sixteen_bits=0.05)

    # The trainers.
    LAYOUT = Tolerance(1e-3, tf32=0.02, sixteen_bits=0.1)  # logprobs, against their spread
    LOSS = 2e-6  # two losses from the same logits
    FUSED_LOSS = Tolerance(1e-4, roundings=1)  # one of which computed its own logits
    ROUTER_LOSS = Tolerance(1e-4, roundings=2)
    LOSS_GRADIENT = Tolerance(1e-5, roundings=2)  # for each element, from the same operations
    SUMMED_LOSS = 1e-3  # the same values, added in another order

    DOCTOR = 1e-4


def attempt(trial: Callable[[], T], unless: Callable[[], bool] | None = None) -> T | Exception:
    """What `trial` returns, or its error if that says something about what was tried.

    `unless` is asked after an error, and lets it pass through.
    """
    try:
        return trial()
    except Exception as error:
        # Any other type of error may be a finding, since a kernel can be a library's Python code.
        if is_out_of_memory(error) or isinstance(error, Warning) or (unless and unless()):
            raise
        release_frames(error)
        return error


def problem_in(trial: Callable[[], str | None]) -> str | None:
    """What is wrong with a kernel, or None. `trial` returns that itself, unless it fails."""
    found = attempt(trial)
    return f"failed ({describe_error(found)})" if isinstance(found, Exception) else found


def describe_error(error: Exception) -> str:
    return f"{type(error).__name__}: {first_line(error)}"


def holds(comparison: bool, device: torch.device) -> bool:
    """The verdict on a comparison of values that `device` has computed."""
    return comparison or not has_values(device)


def agree(found: torch.Tensor, expected: torch.Tensor, tolerance: float) -> bool:
    """Whether the two have one shape, and a `relative_difference` within `tolerance`. `expected`
    may be on the host."""
    if found.shape != expected.shape:
        return False
    difference = relative_difference(found.to(expected.device), expected)
    return holds(difference <= tolerance, found.device)


def relative_difference(found: torch.Tensor, expected: torch.Tensor) -> float:
    """The norm of the difference over the norm of `expected`. It is NaN if either holds one."""
    difference = float((found.float() - expected).norm())
    return 0.0 if difference == 0 else float(difference / expected.float().norm())
