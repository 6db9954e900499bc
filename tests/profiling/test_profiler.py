"""Probes measure the model and not other threads, and one that is in doubt is repeated."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import torch

from tests.architectures import build
from tests.reference import allocate, with_lora
from trainer_rank import PeakTracker
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.cost.scaling import Shape
from trainer_rank.inputs import Unset
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.profiling.profiler import Profiler
from trainer_rank.profiling.self_checks import SelfChecks
from trainer_rank.testing import cpu_memory_limit

MIB = 2**20
LONG = Shape(1, 2000)


class Process:
    """A profiler with its own view of the profile at `path`, as after a restart."""

    def __init__(self, module, path=None):
        model = CausalLM(module)
        self.store = ProfileStore(path, pytest.fail)
        self.store.load(model.identity)
        self.profiler = Profiler(self.store, pytest.fail)
        self.runner = SelfChecks(lambda _: None).runner(model, 2**30)
        self.keys = {(model.adapters.label(Unset), True)}

    def scaling(self, limit_bytes=2**30):
        self.profiler.memory_model(self.runner, self.keys, LONG.length, limit_bytes)
        self.store.save()
        [entry] = self.store.profile.models.values()
        return entry.scaling

    def prediction(self, limit_bytes=2**30):
        scaling = self.scaling(limit_bytes)
        return scaling.at(LONG), scaling.info.head_tile

    def reprobe(self, limit_bytes=2**30):
        memory_model = self.profiler.memory_model(self.runner, self.keys, LONG.length, limit_bytes)
        return self.profiler.reprobe(self.runner, memory_model, LONG.length, limit_bytes)


def on_another_thread(function, *args):
    (thread := threading.Thread(target=function, args=args)).start()
    thread.join()


@contextmanager
def whenever_it_runs(module, action):
    """Does `action` in each forward and backward of `module`, so that the timing is certain."""

    def hook(_module, _args, output):
        action()
        if output.requires_grad:
            output.register_hook(lambda _: action())

    with module.register_forward_hook(hook):
        yield


def wasteful(model):
    """Inflates the probes, as a hook that is later removed may."""

    def waste(_module, _args, output):
        allocate(400 * output.nbytes)

    return model.model.norm.register_forward_hook(waste)


@pytest.mark.parametrize("keeps_them", [False, True])
def test_a_data_loaders_tensors_are_in_no_probe_and_under_no_limit(keeps_them):
    model, queue = with_lora(build("llama"), target_modules=["q_proj", "lm_head"]), []

    def load():
        batch = allocate(8 * MIB + len(queue))
        queue.append(batch if keeps_them else None)

    base = model.get_base_model()
    alone = Process(model).prediction(4 * MIB)
    with (
        whenever_it_runs(base.lm_head, lambda: on_another_thread(load)),
        whenever_it_runs(base.model.norm, lambda: on_another_thread(load)),
    ):
        assert Process(model).prediction(4 * MIB) == alone
    assert len(queue) > 10


def test_a_thread_that_computes_for_the_model_counts_and_leaves_the_probe_in_doubt():
    model = build("llama")
    plain = Process(model).prediction()[0]
    with ThreadPoolExecutor(1) as pool:

        def widen(_module, _args, output):
            pool.submit(allocate, 400 * output.nbytes).result()

        with model.model.norm.register_forward_hook(widen):
            process = Process(model)
            assert process.prediction()[0].forward > plain.forward + LONG.rows * 128 * 300
            assert not process.reprobe()
    assert process.reprobe()
    assert process.prediction()[0] == plain


def test_a_probe_whose_backward_runs_out_of_memory_leaves_nothing_allocated():
    model = build("llama")
    process = Process(model)

    def fail_in_a_large_backward(_module, _args, output):
        if output.requires_grad and output.shape[1] == 67:
            output.register_hook(lambda _: allocate(4 * MIB))

    model.model.layers[1].mlp.up_proj.register_forward_hook(fail_in_a_large_backward)
    assert process.scaling(limit_bytes=150_000).probed == Shape(1, 11)
    with PeakTracker("cpu") as tracker:
        assert process.scaling(2 * MIB).probed == Shape(1, 11)
    assert tracker.peak_bytes > 150_000
    assert tracker.current_bytes == 0


def test_a_probe_that_another_thread_crowded_out_is_tried_again():
    model, held = build("llama"), []
    process = Process(model)
    assert process.scaling(limit_bytes=150_000).probed == Shape(1, 11)

    def fill():
        held.append(allocate(ledgers.ledger(torch.device("cpu")).headroom_bytes()))

    with cpu_memory_limit(4 * MIB):
        with model.model.embed_tokens.register_forward_hook(lambda *_: on_another_thread(fill)):
            assert process.scaling(4 * MIB).probed == Shape(1, 11)
        held.clear()
        assert process.scaling(4 * MIB).probed == Shape(1, 67)


@pytest.mark.parametrize("limit_bytes", [2**30, 150_000], ids=["same probe", "smaller probe"])
def test_a_stored_probe_that_is_too_high_is_replaced_in_the_file_too(tmp_path, limit_bytes):
    model, path = build("llama"), tmp_path / "profile.json"
    with wasteful(model):
        inflated = Process(model, path).prediction()[0]
    restarted = Process(model, path)
    assert restarted.prediction()[0] == inflated
    assert restarted.reprobe(limit_bytes)
    assert restarted.prediction(limit_bytes) == Process(model).prediction(limit_bytes)
    assert Process(model, path).prediction(limit_bytes)[0].forward < inflated.forward / 2


@pytest.mark.parametrize("name", ["llama", "qwen3_next"])
def test_a_stored_probe_that_is_right_stays_and_is_repeated_once(tmp_path, name):
    model, path, forwards = build(name), tmp_path / "profile.json", []
    first = Process(model, path)
    stored = first.scaling().probed
    small = 150_000 if name == "llama" else 3 * MIB
    restarted = Process(model, path)
    assert not restarted.reprobe(limit_bytes=1000)  # no probe fits
    assert not restarted.reprobe(small)
    assert not restarted.reprobe()
    with model.model.norm.register_forward_hook(lambda *_: forwards.append(1)):
        assert not restarted.reprobe()
        assert not first.reprobe()
    assert not forwards
    assert restarted.scaling().probed == stored
