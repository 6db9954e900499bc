"""A call that is interrupted anywhere leaves the model as it was, and the next call right."""

import contextlib
import gc
import os
import random
import sys

import pytest
import torch

import trainer_rank
from tests.architectures import build
from tests.model.test_adapters import two_adapters
from tests.reference import (
    assert_same_gradients,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
)
from trainer_rank import TrainerRank
from trainer_rank.utils.torch_internals import saved_tensor_hooks

LIBRARY = os.path.dirname(trainer_rank.__file__)
SET_UP_AND_CLEAN_UP = {"__enter__", "__exit__", "undo", "restore", "remove", "_unwind"}
SAVINGS = "replayed_count", "recomputed_layers", "chunk_count"


class Interrupter:
    """Numbers the points at which Python handles a signal: a function's start and a C call's end.

    Those in the library and in any context manager count. Each distinct line gets an equal chance,
    so that a clean-up which runs once is as likely to be hit as a loop over all modules.
    """

    def __init__(self, at=None):
        self.at, self.visits = at, {}

    def __call__(self, frame, event, _):
        code = frame.f_code
        if event not in ("call", "c_return"):
            return
        if code.co_name in SET_UP_AND_CLEAN_UP or code.co_filename.startswith(LIBRARY):
            caller = frame.f_back
            line = code.co_filename, frame.f_lineno, caller.f_code.co_filename, caller.f_lineno
            self.visits[line] = self.visits.get(line, 0) + 1
            if (line, self.visits[line]) == self.at:
                raise KeyboardInterrupt  # which also removes this profiler

    def run(self, function):
        """Returns the interrupt. A notebook too keeps it, with all its frames."""
        sys.setprofile(self)
        try:
            function()
        except KeyboardInterrupt as interrupt:
            return interrupt
        finally:
            sys.setprofile(None)


def state(model):
    def shallow(namespace):
        return {
            name: [(key, id(entry)) for key, entry in value.items()]
            if isinstance(value, dict)
            else id(value)
            for name, value in namespace.items()
        }

    return (
        [shallow(vars(owner)) for owner in (*model.modules(), model.config)],
        [parameter.requires_grad for parameter in model.parameters()],
        torch.is_grad_enabled(),
        torch.is_autocast_enabled("cpu"),
        torch.is_autocast_cache_enabled(),
        saved_tensor_hooks(),
        torch.overrides.has_torch_function([torch.empty(0)]),
        torch.nn.functional.scaled_dot_product_attention,
        torch.get_rng_state().tolist(),
    )


def softcapped():
    return build("gemma2"), group(9, [5, 7], 1), {}, set()


def adapters_with_checkpointing():
    model = two_adapters()
    model.gradient_checkpointing_enable()
    item = [
        request(9, 0, adapter="other"),
        request(7, 1),
        request(5, 2, adapter=None, no_grad=True),
    ]
    return model, item, {"recompute": "model"}, set()


def replayed():
    model, item = two_adapters(), [request(130, i, adapter="other") for i in range(4)]
    batch = next(TrainerRank(model, max_child_tokens=1).forward_micro_batches([item]))
    budget = 0.5 * batch.stats.estimated_required_bytes
    return model, item, {"memory_budget": budget}, {"replayed_count"}


def recomputed():
    model, item = two_adapters(), [request(130, 0, adapter="other")]
    batch = next(TrainerRank(model).forward_micro_batches([item]))
    budget = 0.8 * batch.stats.estimated_required_bytes
    return model, item, {"memory_budget": budget}, {"recomputed_layers"}


def chunked():
    model, item = two_adapters(), [request(130, 0, adapter="other")]
    batch = next(TrainerRank(model).forward_micro_batches([item]))
    budget = 0.45 * batch.stats.estimated_required_bytes
    return model, item, {"memory_budget": budget}, {"replayed_count", "chunk_count"}


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")  # in a finaliser
@pytest.mark.parametrize(
    ("set_up", "cold", "interrupts"),
    [
        (softcapped, True, 8),
        (softcapped, False, 24),
        (adapters_with_checkpointing, True, 2),
        (adapters_with_checkpointing, False, 8),
        (replayed, False, 6),
        (recomputed, False, 6),
        (chunked, False, 6),
    ],
)
def test_an_interrupt_at_a_random_point(set_up, cold, interrupts):
    model, item, options, savings = set_up()
    coupled_loss([plain_output(model, sample) for sample in item]).backward()
    expected = take_gradients(model)
    model.train()  # only now: the plain model would recompute its layers under another adapter
    rank = TrainerRank(model, **options)

    def call():
        with contextlib.closing(rank.forward_micro_batches([item])) as batches:
            for batch in batches:
                assert {name for name in SAVINGS if getattr(batch.stats, name)} == savings
                coupled_loss(batch.outputs).backward()

    def interrupted(interrupter):
        nonlocal rank
        if cold:
            rank = TrainerRank(model, **options)
        model.zero_grad()
        return interrupter.run(call)

    call()
    interrupted(counter := Interrupter())
    rng, before, hits = random.Random(0), state(model), 0
    for line in rng.choices(list(counter.visits), k=interrupts):
        interrupter = Interrupter((line, rng.randint(1, counter.visits[line])))
        interrupt = interrupted(interrupter)
        hits += interrupt is not None
        assert state(model) == before, interrupter.at
        model.zero_grad()
        call()
        assert_same_gradients(take_gradients(model), expected)
        del interrupt
        gc.collect()  # or its tensors would be freed in a later call, and add to that budget
        assert state(model) == before, interrupter.at
    assert hits >= interrupts / 2  # one that is raised in a finaliser is lost


def test_an_interrupt_is_not_hidden_by_the_error_that_it_causes_in_a_clean_up():
    def interrupted_hook(*_):
        try:
            raise KeyboardInterrupt
        finally:
            raise RuntimeError("the clean-up failed")

    model = build("llama")
    rank, before = TrainerRank(model), state(model)
    with model.model.norm.register_forward_hook(interrupted_hook), pytest.raises(KeyboardInterrupt):
        rank.forward(request(9, 0))
    assert state(model) == before
