"""The rules that every check of values follows."""

import gc
import weakref

import pytest
import torch

from trainer_rank.utils.checking import Tolerance, agree, attempt, problem_in


def raising(error):
    def trial():
        raise error

    return trial


def test_a_tolerance_is_the_widest_that_the_types_call_for():
    by_kind = Tolerance(1e-4, tf32=0.02, sixteen_bits=0.05)
    assert by_kind.of(torch.float32) == 1e-4
    assert by_kind.of(torch.float32, tf32=True) == 0.02
    assert by_kind.of(torch.float32, torch.uint8, tf32=True) == 0.05
    by_roundings = Tolerance(1e-4, roundings=2)
    assert (by_roundings.of(torch.float32), by_roundings.of(torch.bfloat16)) == (1e-4, 2**-6)


def test_nan_and_another_shape_agree_with_nothing():
    ones = torch.ones(4)
    assert agree(1.05 * ones, ones, 0.1) and not agree(1.2 * ones, ones, 0.1)
    assert not agree(ones[:1], ones, 0.1)
    assert not agree(ones * torch.nan, ones, 0.1)


def test_any_error_of_a_kernel_is_a_finding():
    assert problem_in(raising(TypeError("cause\nadvice"))) == "failed (TypeError: cause)"


def test_a_failed_trial_leaves_nothing_of_its_caller_to_the_garbage_collector():
    def forward():
        activation = torch.ones(4)
        error = attempt(lambda: 1 / 0)
        assert isinstance(error, ZeroDivisionError)
        return weakref.ref(activation)

    gc.disable()
    try:
        assert forward()() is None
    finally:
        gc.enable()


@pytest.mark.parametrize("run", [attempt, problem_in])
@pytest.mark.parametrize(
    "error",
    [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED"), UserWarning()],
    ids=repr,
)
def test_a_lack_of_memory_or_a_warning_is_no_finding(error, run):
    with pytest.raises(type(error)):
        run(raising(error))
