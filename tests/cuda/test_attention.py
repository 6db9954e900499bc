"""PyTorch's real attention operators on the simulated H100: launches, waits and bytes."""

import itertools
import warnings
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch

from tests.attention.test_backends import groups, tree_of
from tests.isolated import exit_at_once, run_isolated
from trainer_rank import PeakTracker, TrainerRankWarning
from trainer_rank.attention.choice import temporary_bytes
from trainer_rank.attention.function import tree_attention
from trainer_rank.attention.layout import TreeMask, lay_out

pytestmark = pytest.mark.cuda_build

# The kernel that each should reach, and how it differs from a bfloat16 layer of Qwen3's.
LAYERS = [
    ("flash", {}),
    ("flash", {"window": 128, "sinks": True, "widths": (64, 64)}),
    ("flash", {"dropout": 0.1, "key_heads": 16}),
    ("flash", {"widths": (192, 128)}),
    ("efficient", {"dtype": torch.float32}),
    ("efficient", {"dtype": torch.float32, "window": 128, "key_heads": 16}),
    ("efficient", {"widths": (512, 512), "key_heads": 2}),
]


def step(tree, observer=None, *, dtype=torch.bfloat16, key_heads=8, widths=(128, 128), **options):
    """Returns a function that runs one layer's attention, forward and backward."""
    window = options.pop("window", None)
    if options.pop("sinks", False):
        options["sinks"] = torch.empty(16, device="cuda", requires_grad=True)
    shapes = (16, widths[0]), (key_heads, widths[0]), (key_heads, widths[1])
    qkv = [
        torch.empty(1, tree.rows, *shape, dtype=dtype, device="cuda")
        .transpose(1, 2)
        .requires_grad_()
        for shape in shapes
    ]
    layout = replace(lay_out(tree), observer=observer)

    def rule(_batch, _head, q, k):
        return (k <= q) & (k > q - (window or tree.rows))

    def run():
        mask = TreeMask(layout, rule, qkv[0].device, window)
        out = tree_attention(*qkv, mask, scale=0.1, **options)
        torch.autograd.grad(out, qkv, torch.empty_like(out))

    return run


def launches_and_waits():
    import simulated_card

    for _, layer in LAYERS:
        step(groups(1, 2, 5, 5), **layer)()  # the check at first use
        launches = []
        for tree in (groups(2, 4, 256, 256), groups(16, 8, 512, 256)):
            run = step(tree, **layer)
            with simulated_card.counting() as counts:
                run()
            assert counts.synchronizations == 0, layer
            launches.append(counts.launches)
        assert 0 < launches[1] <= launches[0] + 2, (layer, launches)  # large tensors go in halves


def counted_and_measured(tree, **layer):
    found = []

    @contextmanager
    def observer(call):
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        with PeakTracker("cuda") as tracker:
            yield
        results = torch.cuda.memory_stats()["requested_bytes.all.current"] - before
        found.append((call, results + temporary_bytes(call, tree), tracker.peak_bytes))

    step(tree, observer, **layer)()
    return found


def counted_bytes():
    long_and_short = tree_of([[0] * 4000, *([i] * 30 for i in range(1, 101))])
    turns = tree_of([[0] * 40 * turn + [1] * 20 for turn in range(1, 101)])
    trees = groups(1, 1, 2000, 1), groups(4, 8, 512, 256), groups(1, 16, 4096, 64)
    wrong = []
    for tree, (kernel, layer) in itertools.product([*trees, long_and_short, turns], LAYERS):
        for call, counted, measured in counted_and_measured(tree, **layer):
            assert call.kernel == kernel
            if not 0.99 * measured <= counted <= 1.05 * measured:
                wrong.append((tree.rows, layer, call.backward, round(counted / measured, 3)))
    torch.use_deterministic_algorithms(True)
    for tree in trees:
        call, counted, measured = counted_and_measured(tree)[1]
        if not 0.99 * measured <= counted <= 1.05 * measured:
            wrong.append((tree.rows, "deterministic", round(counted / measured, 3)))
    assert not wrong, "\n".join(map(str, wrong))


def softcap_warns_once():
    with pytest.warns(TrainerRankWarning, match="slower path.*softcap"):
        step(groups(1, 2, 5, 5), softcap=30.0)()
    step(groups(1, 2, 5, 5), softcap=30.0, key_heads=4)()


def on_the_card():
    # Autograd's own thread could free one step's tensors in the middle of the next.
    torch.autograd.set_multithreading_enabled(False)
    warnings.simplefilter("error", TrainerRankWarning)
    softcap_warns_once()
    launches_and_waits()
    counted_bytes()
    exit_at_once()


def test_fused_paths_take_constant_launches_no_wait_and_their_counted_bytes(simulated_h100):
    run_isolated(on_the_card, env=simulated_h100)
