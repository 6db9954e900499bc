"""Each tile is let go before the next is projected, and the peak falls with it."""

import numpy as np
import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.head.test_values import plain
from trainer_rank import PeakTracker, project_head
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling
from trainer_rank.outputs import floating_tensors
from trainer_rank.requests import OutputSpec

ROWS, WIDTH, VOCABULARY = 96, 4, 3000
TILE_ROWS, TILE_COLUMNS = 32, 1000

TARGETS = np.arange(ROWS) * 31
MODES = {
    "targets": {"targets": TARGETS},
    "logits": {"logits": True},
    "top-k": {"top_k": 3},
    "hidden": {"hidden_states": True},
    "mixed": {
        "targets": TARGETS,
        "top_k": 3,
        "logits": True,
        "hidden_states": True,
        "entropy": True,
    },
}


def linear(dtype):
    return lambda weight: LinearHead(
        weight, None, Transform(), Tiling(TILE_ROWS, TILE_COLUMNS, dtype)
    )


def module(weight):
    return ModuleHead(
        lambda x: x @ weight.T,
        Transform(),
        len(weight),
        weight.nbytes * weight.requires_grad,
        TILE_ROWS,
    )


HEADS = {"native": linear(torch.float32), "pytorch": linear(torch.float64), "module": module}


class TileWatcher(TorchDispatchMode):
    """Holds a weak reference to the storage of every result with a tile's rows and more than a few
    columns: logits, gathered logits, top-k selections. It counts the living at each projection."""

    def __init__(self):
        super().__init__()
        self.storages = set()
        self.alive_at_projections = []
        self.projected_rows = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.overloadpacket is torch.ops.aten.mm and args[0].shape[1] == WIDTH:
            self.alive_at_projections.append(sum(not ref.expired() for ref in self.storages))
            self.projected_rows += len(args[0]) * args[1].shape[1] / VOCABULARY
        result = func(*args, **(kwargs or {}))
        given = {
            StorageWeakRef(t.untyped_storage())
            for t in tree_leaves((args, kwargs))
            if torch.is_tensor(t)
        }
        for tensor in tree_leaves(result):
            if torch.is_tensor(tensor) and tensor.ndim == 2 and len(tensor) == TILE_ROWS:
                if tensor.shape[1] != WIDTH:
                    self.storages |= {StorageWeakRef(tensor.untyped_storage())} - given
            elif torch.is_tensor(tensor) and tensor.numel() == TILE_ROWS * TILE_COLUMNS:
                self.storages |= {StorageWeakRef(tensor.untyped_storage())} - given
        return result


def run_head(fields, grad, make_head=HEADS["native"]):
    hidden, weight = (torch.randn(n, WIDTH, requires_grad=True) for n in (ROWS, VOCABULARY))
    saved = []
    with (
        torch.set_grad_enabled(grad),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.shape) or t, lambda t: t),
        TileWatcher() as forward,
    ):
        [output] = read_outputs(
            make_head(weight), hidden, [OutputSpec(ROWS, **fields)], [np.arange(ROWS)]
        )
    with TileWatcher() as backward:
        if grad:
            sum(tensor.square().sum() for tensor in floating_tensors(output)).backward()
            assert hidden.grad.isfinite().all()
            assert hidden.grad.any()
            assert weight.grad is None or weight.grad.isfinite().all()
    assert all(shape == weight.shape or shape.numel() < VOCABULARY for shape in saved)
    return forward, backward


@pytest.mark.parametrize("grad", [False, True])
@pytest.mark.parametrize("mode", MODES)
@pytest.mark.parametrize("head", HEADS)
def test_no_tile_is_alive_when_the_next_is_projected(head, mode, grad):
    initialized = torch.cuda.is_initialized()
    forward, backward = run_head(MODES[mode], grad, HEADS[head])
    buffers = 0 if head == "module" else 1  # the linear head's one buffer, about to be overwritten
    tiles = 0 if mode == "hidden" else 3 if head == "module" else 9
    assert forward.alive_at_projections == [buffers] * tiles
    assert all(alive == buffers for alive in backward.alive_at_projections)
    assert all(ref.expired() for ref in forward.storages | backward.storages)
    assert torch.cuda.is_initialized() == initialized


@pytest.mark.parametrize("used", ["target_logprobs", "logits", "entropy"])
@pytest.mark.parametrize("head", HEADS)
def test_outputs_that_the_loss_ignores_keep_no_tile_alive(head, used):
    hidden, weight = (torch.randn(n, WIDTH, requires_grad=True) for n in (ROWS, VOCABULARY))
    wanted = [OutputSpec(ROWS, **MODES["mixed"])]
    [output] = read_outputs(HEADS[head](weight), hidden, wanted, [np.arange(ROWS)])
    with TileWatcher() as backward:
        getattr(output, used).square().sum().backward()
    assert set(backward.alive_at_projections) <= {0 if head == "module" else 1}
    assert all(ref.expired() for ref in backward.storages)


def test_the_watcher_notices_a_tile_that_is_kept():
    hidden, weight = torch.randn(ROWS, WIDTH), torch.randn(VOCABULARY, WIDTH)
    with TileWatcher() as watcher:
        for part in hidden.split(TILE_ROWS):
            logits = part @ weight.T  # noqa: F841
    assert watcher.alive_at_projections == [0, 1, 1]


def test_only_rows_that_need_it_are_projected_and_shared_ones_once():
    hidden, weight = torch.randn(ROWS, WIDTH), torch.randn(VOCABULARY, WIDTH)
    targets = np.where(np.arange(ROWS) < 10, TARGETS, -100)
    wanted = [
        OutputSpec(ROWS, targets, entropy=True),
        OutputSpec(ROWS, np.stack([targets, targets], 1)),
        OutputSpec(ROWS, logits=True, output_mask=np.arange(ROWS) >= 93),
        OutputSpec(ROWS, hidden_states=True),
    ]
    with TileWatcher() as watcher:
        read_outputs(HEADS["native"](weight), hidden, wanted, [np.arange(ROWS)] * 4)
    assert watcher.projected_rows == pytest.approx(10 + 3)


def peak_bytes(project, rows, **fields):
    hidden, weight = torch.randn(rows, 16, requires_grad=True), torch.randn(16_000, 16)
    with PeakTracker("cpu") as tracker:
        output = project(hidden, weight, target_tokens=torch.arange(rows), **fields)
        sum(tensor.sum() for tensor in floating_tensors(output)).backward()
    return tracker.peak_bytes


@pytest.mark.parametrize("fields", [{}, {"top_k": 5, "entropy": True}])
def test_the_peak_is_one_tile_and_not_the_logits(fields):
    ours = peak_bytes(project_head, 2048, **fields)
    assert ours < 5 * 2**20
    assert peak_bytes(plain, 1024, **fields) > 25 * ours
    assert peak_bytes(project_head, 4096, **fields) < ours + 2048 * 500
