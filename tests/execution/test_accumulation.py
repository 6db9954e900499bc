"""A split item adds to existing gradients in place, and autograd's contracts still hold."""

import copy
import gc

import pytest
import torch
from torch.autograd.graph import get_gradient_edge

from tests.architectures import build
from tests.reference import (
    assert_same_gradients,
    coupled_loss,
    plain_output,
    request,
    take_gradients,
    train,
)
from trainer_rank import PeakTracker, TrainerRank
from trainer_rank.execution.accumulation import accumulate_early
from trainer_rank.testing import cpu_memory_limit

GROUP = [request(6, i) for i in range(4)]
CPU = torch.device("cpu")


def wide(name="llama"):
    """Its gradients outweigh the activations of `GROUP`."""
    return build(name, hidden_size=128, intermediate_size=512, num_hidden_layers=4)


def gradient_bytes(model):
    return sum(p.nbytes for p in model.parameters())


def give_gradients(model):
    for parameter in model.parameters():
        parameter.grad = torch.full_like(parameter, 0.01)


@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["untied", "tied"])
def test_a_group_that_trains_without_gradients_trains_beside_them(name):
    model = wide(name)
    [first] = train(TrainerRank(model, max_child_tokens=1), [GROUP])
    once = take_gradients(model)
    rank = TrainerRank(model, max_child_tokens=1)
    train(rank, [GROUP])
    model.zero_grad()
    gc.collect()
    assert first.estimated_required_bytes < 1.9 * gradient_bytes(model)
    with cpu_memory_limit(first.estimated_required_bytes):
        steps = train(rank, [GROUP]) + train(rank, [GROUP])
    assert [stats.subforward_count for stats in steps] == [4, 4]
    assert_same_gradients(
        take_gradients(model), {name: 2 * gradient for name, gradient in once.items()}
    )


@pytest.mark.parametrize("hooked", [False, True])
def test_only_hooks_cost_a_second_copy_and_it_is_predicted(hooked):
    model = wide()
    rank = TrainerRank(model, max_child_tokens=1)
    train(rank, [GROUP])
    for parameter in model.parameters() if hooked else ():
        parameter.register_hook(lambda gradient: None)
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [GROUP])
    assert (tracker.peak_bytes > gradient_bytes(model)) == hooked
    assert tracker.peak_bytes <= stats.estimated_required_bytes <= 1.3 * tracker.peak_bytes


def test_parts_that_are_views_are_summed_without_a_third_copy():
    """A transposed weight gets such parts, as a layer's experts do."""
    weight = torch.randn(4, 128, 128, requires_grad=True)
    outputs = [torch.ones(4, 1, 128) @ weight.transpose(1, 2) for _ in range(3)]
    accumulate_early([output.grad_fn for output in outputs], CPU)
    with PeakTracker("cpu") as tracker:
        torch.stack(outputs).sum().backward()
    assert tracker.peak_bytes < 2.1 * weight.nbytes
    assert torch.equal(weight.grad, torch.full_like(weight, 3))


def regularised(loss, parameters):
    (loss + sum(p.square().sum() for p in parameters)).backward()


def twice(loss, _):
    loss.backward(retain_graph=True)
    loss.backward()


def returned_and_then_added(loss, parameters):
    found = torch.autograd.grad(loss, parameters, retain_graph=True)
    loss.backward()
    return found


def with_hooks(loss, parameters):
    seen = []
    parameters[1].register_hook(lambda gradient: gradient.clamp(-1e-3, 1e-3))
    parameters[2].register_post_accumulate_grad_hook(lambda p: seen.append(p.grad.clone()))
    accumulator = get_gradient_edge(parameters[3]).node
    accumulator.register_prehook(lambda gradients: seen.append(gradients[0].clone()))
    loss.backward()
    assert len(seen) == 2
    return seen


def frozen_meanwhile(loss, parameters):
    parameters[1].requires_grad_(False)
    loss.backward()


BACKWARDS = {
    "regularised": regularised,
    "retain_graph": twice,
    "grad": lambda loss, parameters: torch.autograd.grad(loss, parameters[::2]),
    "grad, then backward": returned_and_then_added,
    "inputs": lambda loss, parameters: loss.backward(inputs=parameters[1::2]),
    "hooks": with_hooks,
    "frozen meanwhile": frozen_meanwhile,
}


@pytest.mark.parametrize("backward", BACKWARDS.values(), ids=BACKWARDS)
def test_any_backward_returns_and_leaves_what_it_does_on_the_plain_model(backward):
    results = []
    for split in (False, True):
        model = build("qwen2")
        give_gradients(model)
        if split:
            outputs = TrainerRank(model, max_child_tokens=1).forward(GROUP)
        else:
            outputs = [plain_output(model, sequence) for sequence in GROUP]
        returned = backward(coupled_loss(outputs), list(model.parameters())) or ()
        results.append(take_gradients(model) | dict(enumerate(returned)))
    assert_same_gradients(*results)


def test_reentrant_checkpoints_and_a_loss_that_ignores_the_first_child():
    model = build("qwen2").train()
    model.gradient_checkpointing_enable({"use_reentrant": True})
    twin = copy.deepcopy(model)
    give_gradients(model)
    give_gradients(twin)
    coupled_loss([plain_output(twin, sequence) for sequence in GROUP[1:]]).backward()
    coupled_loss(TrainerRank(model, max_child_tokens=1).forward(GROUP)[1:]).backward()
    assert_same_gradients(take_gradients(model), take_gradients(twin))


def wider_gradient():
    weight = torch.ones(4, 3, dtype=torch.bfloat16, requires_grad=True)
    weight.grad_dtype = torch.float32
    weight.grad = torch.full((4, 3), 1024.0)  # in bfloat16, the parts would be rounded away
    return weight, lambda: weight.sum()


def broadcast():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = torch.ones(3)
    return weight, lambda: (weight + torch.ones(5, 3, dtype=torch.float64)).sum()


def sparse():
    weight = torch.ones(4, 3, requires_grad=True)
    weight.grad = torch.eye(4, 3).to_sparse(1)
    return (
        weight,
        lambda: torch.embedding(weight, torch.tensor([1]), sparse=True).sum() + weight[0, 0],
    )


@pytest.mark.parametrize("case", [wider_gradient, broadcast, sparse])
def test_unusual_gradients_end_as_autograd_leaves_them(case):
    results = []
    for early in (False, True):
        weight, part = case()
        loss = part() + part()
        if early:
            accumulate_early([loss.grad_fn], CPU)
        loss.backward()
        results.append(weight.grad)
    torch.testing.assert_close(*results, atol=0, rtol=0)


@pytest.mark.filterwarnings("ignore:Using backward")
def test_a_backward_that_builds_a_graph_does_not_write_in_place():
    weight = torch.ones(3, requires_grad=True)
    weight.grad = before = torch.zeros(3)
    loss = weight.square().sum() + weight.square().sum()
    accumulate_early([loss.grad_fn], CPU)
    loss.backward(create_graph=True)
    assert not before.any()
    assert torch.autograd.grad(weight.grad.sum(), weight)[0].tolist() == [4, 4, 4]


def test_a_graph_with_very_many_paths_is_walked_once():
    weight = torch.ones((), requires_grad=True)
    weight.grad, seen = torch.zeros(()), []
    state = weight * 1
    state.register_hook(lambda _: seen.append(weight.grad.item()))
    for _ in range(200):  # as chunks do, each refers to earlier ones more than once
        state = (state * 0.5 + state * 0.5) + weight
    accumulate_early([state.grad_fn], CPU)
    state.backward()
    assert (seen, weight.grad.item()) == ([200], 201)
