"""Every back end equals plain attention over each sequence alone."""

import numpy as np
import pytest
import torch

from tests.attention import varlen_operators
from tests.planning.test_chunks import path_tokens
from trainer_rank import PeakTracker
from trainer_rank.attention.backend import Attended, Scoring
from trainer_rank.attention.choice import BACKENDS, Case, problem_with
from trainer_rank.attention.function import tree_attention
from trainer_rank.attention.layout import AttentionCall, TreeMask, lay_out
from trainer_rank.attention.varlen_calls import plan_calls, spans_of_rows, spans_of_tree
from trainer_rank.carry.carry import CarriedState, ChunkCarry
from trainer_rank.carry.stores import DeviceStore
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import OutputSpec, Request

CPU = torch.device("cpu")
VARLEN = "flash", "efficient"
# FlashAttention 3 needs its own library, which has a stand-in only on the simulated card.
PYTORCHS_OWN = [name for name in BACKENDS if name != "flash3"]
RULES = {
    "causal": lambda _b, _h, q, k: k <= q,
    "window": lambda _b, _h, q, k: (k <= q) & (k > q - 9),
    "chunks": lambda _b, _h, q, k: (k <= q) & (k // 11 == q // 11),
    "uneven": lambda _b, _h, q, k: (k <= q) & (k >= q // 3),
}


@pytest.fixture
def operators():
    with varlen_operators.registered():
        yield


def tree_of(sequences):
    requests = [Request(0, (), np.array(ids), OutputSpec(len(ids)), "", True) for ids in sequences]
    return PrefixIndex(requests, PackingOptions(packed=True)).trees(requests)[0]


def random_tree(seed):
    """Each sequence continues a part of an earlier one, so there are long and nested prompts."""
    rng = np.random.default_rng(seed)
    sequences = [rng.integers(0, 3, rng.integers(1, 40))]
    for _ in range(rng.integers(0, 20)):
        earlier = sequences[rng.integers(len(sequences))]
        kept = max(0, len(earlier) - rng.geometric(0.15) + 1)
        sequences.append(np.append(earlier[:kept], rng.integers(0, 3, rng.integers(1, 4))))
    return tree_of(sequences)


def groups(count, size, prompt, completion):
    return tree_of(
        [[group] * prompt + [i] * completion for group in range(count) for i in range(size)]
    )


def tensors(rows, width=8, value_width=8):
    shapes = (1, 4, rows, width), (1, 2, rows, width), (1, 2, rows, value_width), (4,)
    return [torch.randn(shape, dtype=torch.float64, requires_grad=True) for shape in shapes]


def each_alone(q, k, v, sinks, layout, rule):
    out = q.new_zeros(1, q.shape[2], q.shape[1], v.shape[3])
    for rows in layout.rows:
        keys, values = (x[0][:, rows].repeat_interleave(2, dim=0) for x in (k, v))
        positions = torch.arange(len(rows))
        scores = (0.4 * q[0][:, rows] @ keys.mT).where(
            rule(0, 0, positions[:, None], positions), -torch.inf
        )
        scores = torch.cat([scores, sinks[:, None, None].expand(-1, len(rows), 1)], -1)
        out[0, rows] = (scores.softmax(-1)[..., :-1] @ values).transpose(0, 1)
    return out


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", PYTORCHS_OWN)
def test_outputs_and_gradients_equal_each_sequence_alone(operators, name, rule):
    for seed in range(25):
        layout = lay_out(random_tree(seed))
        widths = (8, 8) if name == "cpu" else [(8, 8), (6, 6), (12, 5)][seed % 3]
        q, k, v, sinks = leaves = tensors(layout.tokens.size, *widths)
        mask = TreeMask(layout, RULES[rule], CPU)
        found = tree_attention(q, k, v, mask, scale=0.4, sinks=sinks, backend=BACKENDS[name])
        expected = each_alone(*leaves, layout, RULES[rule])
        grad = torch.randn_like(expected)
        torch.testing.assert_close(
            *((out, *torch.autograd.grad(out, leaves, grad)) for out in (found, expected))
        )


@pytest.mark.parametrize("prompt", [129, 1100])
def test_a_long_causal_run_on_the_cpu_is_exact_and_skips_most_masked_pairs(prompt):
    layout = lay_out(groups(1, 2, prompt, 140))
    q, k, v, sinks = leaves = tensors(layout.tokens.size)
    mask = TreeMask(layout, RULES["causal"], CPU)
    with torch.profiler.profile(record_shapes=True) as profile:
        found = tree_attention(q, k, v, mask, scale=0.4, sinks=sinks, backend=BACKENDS["cpu"])
    expected = each_alone(*leaves, layout, RULES["causal"])
    grad = torch.randn_like(expected)
    torch.testing.assert_close(
        *((out, *torch.autograd.grad(out, leaves, grad)) for out in (found, expected))
    )
    calls = [event.input_shapes for event in profile.events() if "flash_attention" in event.name]
    visible = (layout.positions + 1).sum()
    assert visible <= sum(queries[2] * keys[2] for queries, keys, *_ in calls) < 1.5 * visible


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_memory_of_a_long_runs_backward_on_the_cpu_is_counted(dtype):
    tree, backend, scoring = groups(1, 1, 2000, 1), BACKENDS["cpu"], Scoring(0.3)
    qkv = tuple(torch.randn(tree.rows, heads, 32, dtype=dtype) for heads in (8, 1, 1))
    plan = backend.plan(TreeMask(lay_out(tree), RULES["causal"], CPU))
    merged = Attended(qkv[0], plan.forward(qkv, scoring).log_sum)
    with PeakTracker(CPU) as tracker:
        gradients = plan.backward(qkv[0], qkv, merged, scoring)
    measured = tracker.peak_bytes - sum(gradient.nbytes for gradient in gradients)
    counted = backend.workspace_bytes(AttentionCall.of(*qkv, "cpu")._replace(backward=True), tree)
    assert counted == pytest.approx(measured, rel=0.05)


@pytest.mark.parametrize("name", VARLEN)
def test_each_layers_backward_draws_its_own_forwards_dropout(operators, name):
    layout = lay_out(groups(1, 6, 4, 1))  # two calls
    mask = TreeMask(layout, RULES["causal"], CPU)

    def two_layers(q, k, v):
        torch.manual_seed(0)
        options = {"scale": 0.4, "dropout": 0.3, "backend": BACKENDS[name]}
        q = tree_attention(q, k, v, mask, **options).transpose(1, 2)
        return tree_attention(q, k, v, mask, **options)

    assert torch.autograd.gradcheck(two_layers, tensors(layout.tokens.size)[:3], fast_mode=True)


def in_chunks(tree, max_rows, qkv, rule, window=None, **options):
    """Attention for the rows of `lay_out(tree)`, which the chunks take in that order."""
    state, links, parts = CarriedState(DeviceStore()), {}, []
    whole = lay_out(tree)
    row_of = {
        tuple(request.tokens[: position + 1]): row
        for request, rows in zip(tree.requests, whole.rows, strict=True)
        for position, row in enumerate(rows)
    }
    order = []
    for chunk in cut_into_chunks(tree, max_rows):
        carry = ChunkCarry(chunk, state, links.get(chunk.parent))
        layout, path = lay_out(chunk.pieces, carry), path_tokens(chunk)
        rows = np.empty(chunk.pieces.rows, np.int64)
        for piece, start, own in zip(chunk.pieces.requests, chunk.starts, layout.rows, strict=True):
            tokens = *path[:start], *piece.tokens
            rows[own] = [row_of[tokens[: start + i + 1]] for i in range(len(own))]
        mask = TreeMask(layout, rule, CPU, window)
        parts.append(tree_attention(*(x[:, :, rows] for x in qkv), mask, **options))
        links[chunk] = carry.close()
        order += rows.tolist()
    return torch.cat(parts, 1)[:, np.argsort(order)]


@pytest.mark.parametrize("rule", RULES)
@pytest.mark.parametrize("name", PYTORCHS_OWN)
def test_chunks_with_carried_keys_equal_each_sequence_alone(operators, name, rule):
    for seed in range(8):
        tree = random_tree(seed)
        q, k, v, sinks = leaves = tensors(tree.rows)
        options = {"scale": 0.4, "sinks": sinks, "backend": BACKENDS[name]}
        window = {"window": 9, "chunks": 11}.get(rule) if seed % 2 else None
        found = in_chunks(tree, (3, 7, 16)[seed % 3], (q, k, v), RULES[rule], window, **options)
        expected = each_alone(*leaves, lay_out(tree), RULES[rule])
        grad = torch.randn_like(expected)
        torch.testing.assert_close(
            *((out, *torch.autograd.grad(out, leaves, grad)) for out in (found, expected))
        )


@pytest.mark.parametrize("name", [*VARLEN, "plain"])
def test_backward_draws_the_forwards_dropout_for_carried_keys(operators, name):
    tree = groups(1, 3, 6, 2)

    def attend(*qkv):
        torch.manual_seed(0)
        return in_chunks(
            tree, 4, qkv, RULES["causal"], scale=0.4, dropout=0.3, backend=BACKENDS[name]
        )

    assert torch.autograd.gradcheck(attend, tensors(tree.rows)[:3], fast_mode=True)


def calls_for(tree, window=None, padded=False):
    return plan_calls(spans_of_tree(tree, window), window, padded=padded)


def test_the_calls_do_not_grow_with_the_requests():
    assert len(calls_for(groups(16, 8, 512, 256))) == 1
    assert len(calls_for(groups(16, 8, 512, 256), window=128)) == 1
    [unrelated] = calls_for(groups(200, 1, 50, 50))
    assert not unrelated.gathers_keys
    for count, size in ((1, 16), (1, 256), (8, 64)):
        tree = groups(count, size, 8192, 64)
        calls = calls_for(tree)
        assert len(calls) == 2
        assert sum(call.keys for call in calls) < 2 * tree.rows


def test_a_fork_at_each_of_1000_turns_takes_few_calls_of_bounded_size():
    tree = tree_of([[0] * 4 * turn + [1, 1] for turn in range(1, 1001)])
    calls = calls_for(tree)
    assert len(calls) <= 10
    assert max(call.keys for call in calls) <= 3 * tree.rows


def test_a_padding_kernel_gets_a_long_request_apart_from_many_short_ones():
    tree = tree_of([[0] * 8000, *([i] * 10 for i in range(1, 201))])
    calls = calls_for(tree, padded=True)
    assert len(calls) == 2
    assert all(len(call.spans) * call.query_counts.max() <= 3 * tree.rows for call in calls)


@pytest.mark.parametrize(("rule", "window"), [("causal", None), ("window", 9)])
def test_memory_is_counted_for_the_spans_that_run(rule, window):
    for seed in range(25):
        tree = random_tree(seed)
        mask = TreeMask(lay_out(tree), RULES[rule], CPU)
        assert spans_of_rows(mask.positions, mask.first_keys)[0] == spans_of_tree(tree, window)


def case(dtype=torch.float32, **options):
    return Case(CPU, dtype, 8, 2, 16, 16, **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_the_first_use_check_passes_right_kernels_and_draws_no_random_number(operators, dtype):
    before = torch.get_rng_state()
    assert problem_with(BACKENDS["cpu"], case(dtype, window=True)) is None
    for name in VARLEN:
        assert problem_with(BACKENDS[name], case(dtype, window=True, dropout=True)) is None
    assert torch.equal(before, torch.get_rng_state())


def with_argument(position, change):
    def backward(*arguments, **options):
        arguments = list(arguments)
        arguments[position] = change(arguments[position])
        return varlen_operators.flash_backward(*arguments, **options)

    return backward


def without_window(*arguments, scale, **_):
    return varlen_operators.flash_backward(*arguments, scale=scale)


def missing(*_, **__):
    raise RuntimeError("no kernel image")


@pytest.mark.parametrize(
    ("backward", "options", "problem"),
    [
        (with_argument(4, torch.zeros_like), {}, "disagrees"),  # it ignores the merged output
        (with_argument(11, lambda _: True), {}, "disagrees"),  # it is always causal
        (with_argument(12, lambda seed: seed + 1), {"dropout": True}, "disagrees"),
        (without_window, {"window": True}, "disagrees"),
        (missing, {}, "no kernel image"),
    ],
)
def test_the_first_use_check_catches_a_wrong_or_failing_kernel(backward, options, problem):
    with varlen_operators.registered(_flash_attention_backward=backward):
        assert problem in problem_with(BACKENDS["flash"], case(**options))
