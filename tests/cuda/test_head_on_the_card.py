"""The head at Qwen's vocabulary on the simulated card: its launches, its waits and its bytes."""

import itertools
from contextlib import contextmanager
from unittest import mock

import numpy as np
import pytest
import torch
from peft import LoraConfig, get_peft_model

import simulated_card
from simulated_card.models import qwen3
from tests.cuda.blocks import GIB, runtime
from tests.head.as_cuda import KERNELS
from tests.isolated import run_isolated
from tests.reference import request, train
from trainer_rank import PeakTracker, TrainerRank, TrainerRankMemoryError
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.module import ModuleHead, tile_rows
from trainer_rank.head.protocol import HeadRequest, Transform
from trainer_rank.head.readout import read_outputs
from trainer_rank.head.tiles import Tiling
from trainer_rank.outputs import floating_tensors
from trainer_rank.profiling.probe import measure_tile
from trainer_rank.requests import STATISTICS, OutputSpec
from trainer_rank.utils.device import Download
from trainer_rank.utils.recomputation import PendingChecks

pytestmark = pytest.mark.cuda_build

ROWS, WIDTH, VOCABULARY = 4000, 1024, 151_936


@contextmanager
def device_is_behind():
    """No event has been reached, until it is waited for."""
    runtime().simulated_set_streams_busy(1)
    yield
    runtime().simulated_set_streams_busy(0)


def read_everything(head, requests):
    """The launches of the readout and of its backward, once they are seen to be as counted."""
    length = ROWS // requests
    ids = np.tile(np.arange(5), (length, 1))
    wanted = {"top_k": 3, "entropy": True, "statistics": STATISTICS, "support": ids}
    specs = [OutputSpec(length, ids[:, 0], **wanted)] * requests
    hidden = torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    measured = measure_tile(head, hidden) if isinstance(head, ModuleHead) else {}
    cost = head.cost(hidden, measured).of(specs, [0] * requests, ROWS, True)
    with PeakTracker("cuda") as tracker:
        with simulated_card.counting() as forward:
            outputs = read_outputs(head, hidden, specs, np.arange(ROWS).reshape(requests, length))
        assert tracker.peak_bytes == pytest.approx(cost.forward, rel=0.02)
        # The loss ignores the first request, and its gradients are broadcast, as a sum's are.
        tensors = [tensor for output in outputs[1:] for tensor in floating_tensors(output)]
        gradients = [tensor.new_ones(()).expand_as(tensor) for tensor in tensors]
        with simulated_card.counting() as backward:
            torch.autograd.grad(tensors, hidden, gradients)
    peak = cost.outputs + cost.saved + cost.output_gradients + cost.backward
    assert tracker.peak_bytes == pytest.approx(max(peak, cost.forward), rel=0.02)
    assert forward.synchronizations == backward.synchronizations == 0
    return forward.launches + backward.launches


def readout():
    weight = torch.empty(VOCABULARY, WIDTH, dtype=torch.bfloat16, device="cuda")
    for head in (
        LinearHead(weight, None, Transform()),
        LinearHead(weight.detach().requires_grad_(), None, Transform(0.5, 30.0)),
        ModuleHead(lambda rows: rows @ weight.T, Transform(), VOCABULARY, 0, tile_rows=1024),
    ):
        few, many = read_everything(head, 2), read_everything(head, 200)
        assert many <= 1.1 * few


def project_an_awkward_shape(kernels, trained):
    dtype = torch.bfloat16
    hidden, weight = (torch.empty(rows, 64, device="cuda", dtype=dtype) for rows in (3000, 9001))
    hidden.requires_grad_(), weight.requires_grad_(trained)
    query = HeadRequest(np.arange(3000), np.arange(3000), top_k=2, entropy=trained, logits=trained)
    head = LinearHead(weight, None, Transform(0.5, 30.0), Tiling.for_gpu(24 * GIB, dtype, kernels))
    with simulated_card.counting() as counts:
        parts = [part for part in head.project(hidden, query) if torch.is_tensor(part)]
        sum(part.sum() for part in parts if part.is_floating_point()).backward()
    assert counts.synchronizations == 0
    assert all(part.device == hidden.device for part in parts)
    for leaf in (hidden, weight)[: 1 + trained]:
        assert (leaf.grad.shape, leaf.grad.dtype) == (leaf.shape, dtype)


def adapter_on_the_head():
    config = LoraConfig(r=16, target_modules=["q_proj", "lm_head"])
    model = get_peft_model(qwen3("0.6B", num_hidden_layers=1, tie_word_embeddings=False), config)
    items, tiles = [[request(512, seed, entropy=True) for seed in range(8)]], []
    head = model.get_output_embeddings().base_layer
    head.register_forward_pre_hook(lambda _, inputs: tiles.append(len(inputs[0])))
    for budget, rows in ((None, 1024), (20 * GIB, 256), (2 * GIB, 110)):
        rank = TrainerRank(model, memory_budget=budget)
        train(rank, items)
        tiles.clear()
        with PeakTracker("cuda") as tracker, simulated_card.counting() as counts:
            [stats] = train(rank, items)
        assert (max(tiles), counts.synchronizations) == (rows, 0)
        assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


def smallest_tiles_before_a_refusal():
    config = LoraConfig(r=16, target_modules=["lm_head"])
    model = get_peft_model(qwen3("0.6B", num_hidden_layers=1, tie_word_embeddings=False), config)
    items, tiles = [request(24_000, 0, logits=True, no_grad=True)] * 2, []
    head = model.get_output_embeddings().base_layer
    head.register_forward_pre_hook(lambda _, inputs: tiles.append(len(inputs[0])))
    with pytest.raises(TrainerRankMemoryError) as refusal:  # here, tiles are the smallest anyway
        TrainerRank(model, memory_budget=2 * GIB).forward(items)
    budget = int(1.002 * refusal.value.predicted_peak_bytes)
    assert tile_rows(VOCABULARY, model.device, budget) > 110
    rank = TrainerRank(model, memory_budget=budget)
    tiles.clear()
    rank.forward(items)
    assert max(tiles) == 110


def map_logits():
    rank = TrainerRank(qwen3("0.6B", num_hidden_layers=1))
    hidden = torch.empty(ROWS, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)
    with device_is_behind():
        for _ in range(2):  # the first call has the self-check, and waits for the trials of fn
            with simulated_card.counting() as forward:
                values = rank.map_logits(lambda logits: logits.float().logsumexp(-1), hidden)
        waits = [runtime().simulated_synchronizations()]
        hidden.register_hook(lambda _: waits.append(runtime().simulated_synchronizations()))
        values.sum().backward()
    assert forward.synchronizations == 0
    assert waits[0] == waits[1] < runtime().simulated_synchronizations()  # only once it has ended


def map_logits_where_no_backward_may_follow():
    """The card gives no values, so each trial is made to fail once one `fn` has passed."""
    rank = TrainerRank(qwen3("0.6B", num_hidden_layers=1))
    hidden = torch.empty(8, WIDTH, dtype=torch.bfloat16, device="cuda", requires_grad=True)

    def total(logits):
        return logits.sum(-1)

    decorated = torch.autocast("cuda", enabled=False)  # all that it wraps have the same code
    for fn in (total, decorated(total)):
        rank.map_logits(fn, hidden)
    with device_is_behind(), mock.patch.object(Download, "arrays", return_value=[True]):
        values = rank.map_logits(total, hidden)
        with pytest.raises(ValueError, match="rows apart"):
            values.sum().backward()
        with torch.no_grad(), pytest.raises(ValueError, match="rows apart"):
            rank.map_logits(total, hidden)
        with pytest.raises(ValueError, match="rows apart"):
            rank.map_logits(decorated(lambda logits: logits.mean(-1)), hidden)


def on_the_card():
    # Autograd's own thread may free one backward's tensors during the next measurement.
    with torch.autograd.set_multithreading_enabled(False):
        readout()
        for kernels, trained in itertools.product(KERNELS.values(), (False, True)):
            project_an_awkward_shape(kernels, trained)
    map_logits()
    map_logits_where_no_backward_may_follow()
    adapter_on_the_head()
    smallest_tiles_before_a_refusal()


def test_the_head_never_waits_and_its_launches_and_bytes_are_as_planned(simulated_h100):
    run_isolated(on_the_card, env=simulated_h100)


def late_check():
    def refuse(failed):
        if failed.arrays()[0]:
            raise ValueError("it failed")

    leaf = torch.ones(1, requires_grad=True)
    with device_is_behind():
        failed = Download([torch.tensor(True).cuda()], torch.device("cuda"))
        loss = 2 * leaf
        loss.register_hook(lambda _: PendingChecks().add(failed, refuse))
        with pytest.raises(ValueError, match="it failed"):
            loss.backward()
    assert leaf.grad.item() == 2
    with pytest.raises(ValueError, match="it failed"):
        PendingChecks().add(failed, refuse)


def test_a_check_that_has_not_arrived_is_raised_when_backward_ends(simulated_runtime):
    run_isolated(late_check, env=simulated_runtime)
