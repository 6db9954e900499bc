"""Admission, measured with real allocations."""

import weakref

import pytest
import torch

from tests.architectures import build
from tests.children import OneChild
from tests.random_calls import Scenario
from tests.reference import (
    allocate,
    coupled_loss,
    group,
    request,
    train,
    unchunkable,
    warmed,
    with_lora,
)
from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)
from trainer_rank.testing import cpu_memory_limit

MB = 10**6
ITEMS = [request(40 + 7 * (i % 9), i) for i in range(60)]


def inside_budget(rank, items, body=None, **options):
    with PeakTracker("cpu") as tracker:
        stats = train(rank, items, body, **options)
    assert tracker.peak_bytes <= rank.memory_budget
    return stats, tracker.peak_bytes


@pytest.mark.parametrize("no_grad", [False, True])
@pytest.mark.parametrize("fields", [{}, {"logits": True}, {"top_k": 20, "hidden_states": True}])
def test_the_very_first_call_stays_inside_and_fills_most_of_it(fields, no_grad):
    rank = TrainerRank(build("llama"), memory_budget=6 * MB)
    items = [request(40 + 7 * (i % 9), i, **fields) for i in range(120)]
    stats, peak_bytes = inside_budget(rank, items, no_grad=no_grad)
    assert [s.cold_start for s in stats[:2]] == [True, False]
    assert peak_bytes > 0.8 * rank.memory_budget


def test_without_a_budget_admission_stays_inside_what_is_free():
    with cpu_memory_limit(5 * MB):
        stats = train(TrainerRank(build("llama"), oom_retries=0), ITEMS)
    assert len(stats) > 3
    assert all(s.available_bytes <= 5 * MB for s in stats)


@pytest.mark.parametrize("lengths", [(8, 4096, 1024), (1024, 4096, 8)])
def test_a_fixed_cost_is_not_priced_per_token(lengths):
    model = build("llama", vocab_size=20_000)
    rank = TrainerRank(model, memory_budget=60 * MB)
    for length in lengths:
        inside_budget(rank, [request(length, 0)])
        model.zero_grad()


def test_the_estimate_never_falls_when_work_is_added():
    rank = TrainerRank(build("llama"))
    train(rank, ITEMS[:3])

    def estimate(*requests):
        return next(rank.forward_micro_batches([requests])).stats.estimated_required_bytes

    by_length = [
        estimate(request(length, 0)) for length in (1, 2, 66, 67, 191, 192, 767, 768, 1500)
    ]
    by_count = [estimate(*ITEMS[:count]) for count in range(1, 12)]
    outputs = [("entropy", True), ("top_k", 3), ("hidden_states", True), ("logits", True)]
    by_outputs = [estimate(request(99, 0, **dict(outputs[:count]))) for count in range(5)]
    for estimates in (by_length, by_count, by_outputs):
        assert estimates == sorted(set(estimates))


@pytest.mark.slow
def test_a_change_of_mode_between_calls_is_noticed():
    model = with_lora(build("llama", num_hidden_layers=6), lora_dropout=0.1).train()
    model.gradient_checkpointing_enable()
    rank = TrainerRank(model, memory_budget=8 * MB, recompute="model")
    checkpointed, _ = inside_budget(rank, ITEMS)
    model.eval()
    evaluating, _ = inside_budget(rank, ITEMS[:30])
    assert evaluating[0].packed_tokens < checkpointed[1].packed_tokens / 2
    for change in (model.train, model.gradient_checkpointing_disable, model.requires_grad_):
        change()
        inside_budget(rank, ITEMS[:30])
    with torch.autocast("cpu", torch.bfloat16):
        inside_budget(rank, ITEMS[:20])
    inside_budget(rank, ITEMS[:20], adapter=None)


def test_a_heavy_loss_shrinks_later_micro_batches_but_not_what_a_child_retains():
    model = build("llama")
    rank = TrainerRank(model, memory_budget=12 * MB)
    light, _ = inside_budget(rank, ITEMS)
    other_outputs = [request(200, 0, target_tokens=None, entropy=True)]
    before = next(rank.forward_micro_batches(other_outputs)).stats.estimated_required_bytes

    def three_times_the_forward(batch):
        allocate(3 * 7000 * batch.stats.packed_tokens)

    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        heavy = train(rank, ITEMS, three_times_the_forward)
    assert heavy[1].packed_tokens < light[1].packed_tokens / 3
    repeat, _ = inside_budget(rank, ITEMS, three_times_the_forward)
    assert repeat[1].packed_tokens > light[1].packed_tokens / 8
    assert next(rank.forward_micro_batches(other_outputs)).stats.estimated_required_bytes == before


@pytest.mark.parametrize("share", [0.3, 0.6])
def test_what_the_caller_keeps_makes_the_next_micro_batch_smaller(share):
    rank = warmed(TrainerRank(build("llama"), memory_budget=10 * MB))
    kept, stats = [], []
    with PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches(ITEMS):
            coupled_loss(batch.outputs).backward()
            kept = kept or [allocate(share * rank.memory_budget)]
            stats.append(batch.stats)
    assert tracker.peak_bytes <= rank.memory_budget
    assert stats[1].available_bytes <= (1 - share) * rank.memory_budget
    assert stats[1].packed_tokens < (1.1 - share) * stats[0].packed_tokens


def test_no_reference_to_a_batch_is_kept():
    rank = TrainerRank(build("llama"), max_child_tokens=1)
    batches = rank.forward_micro_batches([group(5, [9, 9], seed, logits=True) for seed in range(2)])
    with PeakTracker("cpu") as tracker:
        logits = weakref.ref(next(batches).outputs[0][0].logits)
    assert logits() is None
    assert tracker.current_bytes <= 0


def test_forward_in_the_body_shares_the_loops_budget():
    rank = warmed(TrainerRank(unchunkable(build("llama")), memory_budget=8 * MB))
    large = request(700, 0)
    rank.forward(large)
    batches = rank.forward_micro_batches(ITEMS)
    batch = next(batches)
    reference = rank.forward(batch.inputs[:2], no_grad=True)
    torch.testing.assert_close(reference[1].target_logprobs, batch.outputs[1].target_logprobs)
    with pytest.raises(TrainerRankMemoryError):
        rank.forward(large)
    coupled_loss(batch.outputs).backward()
    assert next(batches).indices


def test_a_later_budget_applies_to_forward_beside_a_suspended_loop():
    rank = TrainerRank(unchunkable(build("llama")), memory_budget=2 * MB)
    suspended = rank.forward_micro_batches(ITEMS)
    next(suspended)
    rank.memory_budget = 20 * MB
    assert len(rank.forward(request(700, 0)).target_logprobs) == 700
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):  # the loop's own
        suspended.close()


def first_peak_and_requirement(rank, items):
    rank.forward(request(4, 0))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, items)
    return tracker.peak_bytes, stats.estimated_required_bytes


def test_a_window_longer_than_the_probes_is_priced():
    model = build("mistral", sliding_window=600, num_attention_heads=16).train()
    model.gradient_checkpointing_enable()
    rank = TrainerRank(model, recompute="model")  # or saved activations would hide attention's peak
    peak_bytes, required_bytes = first_peak_and_requirement(rank, [request(1500, 0)])
    assert required_bytes / 1.1 == pytest.approx(peak_bytes, rel=0.05)


def test_short_rows_that_a_recurrent_kernel_rounds_up_are_priced():
    items = [[request(12, i) for i in range(40)]]
    peak_bytes, required_bytes = first_peak_and_requirement(
        TrainerRank(build("qwen3_5_text")), items
    )
    assert required_bytes / 1.1 == pytest.approx(peak_bytes, rel=0.05)


def test_room_is_made_before_the_forward_and_again_before_the_loss(monkeypatch):
    """What making room does on CUDA is tested on the simulated runtime, where no model can run."""
    model, events = build("llama"), []
    model.register_forward_pre_hook(lambda *_: events.append("forward"))
    rank = TrainerRank(model)
    rank.forward(ITEMS[0])
    events.clear()
    monkeypatch.setattr(
        "trainer_rank.loop.scheduler.make_room", lambda _, nbytes: events.append(nbytes)
    )
    with PeakTracker("cpu") as tracker:
        batch = next(rank.forward_micro_batches(ITEMS))
    required_bytes = batch.stats.estimated_required_bytes
    assert events == [required_bytes, "forward", required_bytes - tracker.current_bytes]


@pytest.mark.parametrize("name", ["gpt2", "llama4_text", "qwen3_moe"])
@pytest.mark.filterwarnings("ignore:.*padded rows")
def test_a_change_of_kernel_or_type_between_calls_is_noticed(name):
    model = build(name)
    rank = TrainerRank(model)
    changes = {
        "gpt2": model.double,
        "llama4_text": lambda: model.set_attn_implementation("sdpa"),
        "qwen3_moe": lambda: model.set_experts_implementation("batched_mm"),
    }
    rank.forward(request(4, 0))
    [before] = train(rank, [request(500, 0)])
    changes[name]()
    with PeakTracker("cpu") as tracker:
        [after] = train(rank, [request(500, 0)])
    assert after.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)
    assert before.estimated_required_bytes / 1.1 != pytest.approx(tracker.peak_bytes, rel=0.2)


@pytest.mark.parametrize("no_grad", [True, False])
@pytest.mark.parametrize(
    ("name", "sizes"), [("qwen3_moe", {"moe_intermediate_size": 96}), ("gpt_oss", {})]
)
def test_the_most_uneven_routing_is_predicted(name, sizes, no_grad):
    """Experts that run one at a time take the most memory when all rows go to the same ones."""
    model, ids = build(name, **sizes), torch.full((40,), 7)
    model.set_experts_implementation("eager")
    item = ForwardInput(input_tokens=ids, target_tokens=ids, no_grad=no_grad)
    rank = TrainerRank(model)
    rank.forward(ForwardInput(input_tokens=ids[:2], target_tokens=ids[:2], no_grad=no_grad))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [item])
    assert 0.85 <= tracker.peak_bytes / (stats.estimated_required_bytes / 1.1) <= 1.03


def test_what_the_later_layers_keep_is_predicted_when_the_first_are_recomputed():
    """With these weights, the probe on varied tokens takes some experts' blocks for fixed ones."""
    child = OneChild(Scenario(12108).model, [request(60, seed) for seed in range(3)])
    for layers in (2, 3):
        predicted_bytes = child.estimate(recomputed_layers=layers).peak_bytes
        assert 0.8 <= child.peak_bytes(recomputed_layers=layers) / predicted_bytes <= 1.05
