"""The promise, on real allocations: a quick part of what benchmarks/admission.py measures."""

import json
import random
import threading
from dataclasses import replace

import pytest
import torch

from tests.architectures import ARCHITECTURES, build
from tests.reference import allocate, group, request, tokens, train, unchunkable, with_lora
from tests.workloads import MIXES, Workload, fill, run
from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankMemoryError,
    TrainerRankWarning,
)
from trainer_rank.testing import cpu_memory_limit

MB = 10**6


@pytest.mark.parametrize("seed", range(len(ARCHITECTURES)))
def test_a_random_workload_from_cold_is_inside_its_budget_or_rightly_refused(seed):
    workload = Workload.draw(seed, longest=400)
    [outcome] = run(replace(workload, loss="light") if seed % 2 else workload)
    assert not outcome.broke_the_promise
    assert not outcome.wrongly_refused
    scratch_bytes = 8192  # oneDNN's differs between processors, and outweighs a few tokens
    for batch in outcome.batches:  # a lone item may be the first to show how heavy the loss is
        if batch["items"] > 1 or outcome.workload.loss == "light":
            assert batch["peak_bytes"] <= 1.05 * batch["predicted_bytes"] + scratch_bytes


@pytest.mark.parametrize("mix", MIXES)
def test_with_many_small_items_the_largest_micro_batch_uses_most_of_the_budget(mix):
    assert fill(replace(Workload.draw(0), mix=mix, loss="light")) >= 0.8


def estimate(rank, requests):
    with_no_loss = rank.forward_micro_batches([requests])
    return next(with_no_loss).stats.estimated_required_bytes


@pytest.mark.filterwarnings("ignore:.*padded rows")
@pytest.mark.parametrize("no_grad", [False, True])
@pytest.mark.parametrize("name", ["llama", "gemma2", "qwen3_5_text", "bloom"])
def test_the_estimate_never_falls_on_a_random_walk_of_added_work(name, no_grad):
    rng, rank = random.Random(0), TrainerRank(build(name))
    requests = group(20, [9, 30], 1, no_grad=no_grad)
    before = estimate(rank, requests)
    for step in range(40):
        index = rng.randrange(len(requests))
        old = requests[index]
        more = tokens(rng.choice([1, 1, 40]), step)
        kept = len(old.input_tokens) if step % 3 else rng.randrange(len(old.input_tokens))
        longer = replace(
            old,
            input_tokens=torch.cat([old.input_tokens[:kept], more]),
            target_tokens=torch.cat([old.target_tokens[:kept], more]),
        )
        if step % 3 == 0:
            requests.append(longer)
        elif step % 3 == 1:
            requests[index] = longer
        else:
            outputs = {"entropy": True, "hidden_states": True, "logits": True, "top_k": step}
            requests[index] = replace(old, **dict([rng.choice(list(outputs.items()))]))
        after = estimate(rank, requests)
        assert before <= after, step
        before = after


def test_a_loss_that_works_on_one_request_at_a_time_carries_over_to_a_long_one():
    def body(batch):
        allocate(8 * max(output.logits.nbytes for output in batch.outputs))

    rank = TrainerRank(build("llama"))
    train(rank, [request(20, i, logits=True) for i in range(30)], body)
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [request(600, 0, logits=True)], body)
    assert not stats.cold_start
    assert tracker.peak_bytes <= stats.estimated_required_bytes


def test_a_loss_seen_with_some_outputs_counts_when_others_join_them():
    rank = TrainerRank(build("llama"))
    train(rank, [request(50, 0)], lambda _: allocate(20 * MB))
    assert estimate(rank, [request(50, 0), request(9, 1, entropy=True)]) > 20 * MB
    assert 20 * MB < estimate(rank, [request(50, 0, logits=True)]) < 25 * MB


def test_the_first_micro_batch_with_logits_leaves_room_for_a_loss_that_copies_them():
    items = [request(30, i, logits=True) for i in range(60)]
    with cpu_memory_limit(40 * MB):
        for batch in TrainerRank(with_lora(build("llama", vocab_size=8000))).forward_micro_batches(
            items
        ):
            logprobs = torch.cat([output.logits for output in batch.outputs]).log_softmax(1)
            logprobs[:, 0].sum().backward()
            del logprobs
    assert len(batch.indices) < 30


def test_a_backward_that_retains_its_graph_is_learned():
    model = build("llama", num_hidden_layers=1, intermediate_size=512)
    rank, items = TrainerRank(model), [request(300, 0)]
    ratios = []
    for _ in range(2):
        with PeakTracker("cpu") as tracker:
            for batch in rank.forward_micro_batches(items):
                batch.outputs[0].target_logprobs.sum().backward(retain_graph=True)
        model.zero_grad()
        ratios.append(tracker.peak_bytes / batch.stats.estimated_required_bytes)
        del batch
    assert ratios[0] > 1
    assert ratios[1] <= 1 / 1.09


def wide_items(lengths):
    return [ForwardInput(input_tokens=tokens(n, i), logits=True) for i, n in enumerate(lengths)]


def test_the_outputs_that_a_for_loop_holds_are_counted_through_the_forward_only():
    rank, logits_bytes = TrainerRank(with_lora(build("llama", vocab_size=20_000))), 8 * MB
    with cpu_memory_limit(2.8 * logits_bytes):
        for batch in rank.forward_micro_batches(wide_items([100] * 3)):
            batch.outputs[0].logits.mean().backward()
    assert batch.stats.available_bytes > 2.7 * logits_bytes


def test_a_caller_who_collects_outputs_is_refused_before_the_budget_is_passed():
    rank, kept = TrainerRank(with_lora(build("llama", vocab_size=20_000))), []

    def collect():
        for batch in rank.forward_micro_batches(wide_items([100] * 9)):
            batch.outputs[0].logits.mean().backward()
            kept.append(batch.outputs[0].logits.detach())

    with cpu_memory_limit(38 * MB), pytest.raises(TrainerRankMemoryError, match="does not fit"):
        collect()
    assert len(kept) == 3


def test_a_small_item_goes_between_two_whose_outputs_do_not_fit_together():
    rank = TrainerRank(build("llama", vocab_size=20_000), oom_retries=0)
    with cpu_memory_limit(12 * MB):
        batches = rank.forward_micro_batches(wide_items([3, 100, 100]), no_grad=True)
        order = [batch.indices for batch in batches]
    assert order[1] == [0]


@pytest.mark.parametrize("budget", [30_000, 150_000, 400_000])
def test_probes_never_pass_the_budget(budget):
    rank, long = TrainerRank(build("llama"), memory_budget=budget), request(500, 0)
    with PeakTracker("cpu") as tracker, pytest.raises(TrainerRankMemoryError):
        rank.forward(long)
    assert tracker.peak_bytes <= budget


def test_another_thread_may_allocate_past_the_budget_during_a_probe():
    model, sizes = build("llama"), []

    def in_another_thread(*_):
        thread = threading.Thread(target=lambda: sizes.append(allocate(50 * MB).nbytes))
        if not sizes:
            thread.start()
            thread.join()

    with (
        model.register_forward_pre_hook(in_another_thread),
        pytest.warns(TrainerRankWarning, match="over the memory_budget"),
    ):
        TrainerRank(model, memory_budget=MB).forward(request(9, 0))
    assert sizes == [50 * MB]


def test_a_mask_that_padded_rows_need_only_past_a_long_window_is_priced():
    model = build("llama4_text", attention="sdpa", attention_chunk_size=300)
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="padded rows"):
        train(rank, [request(200, 0)])
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [request(1500, 0)])
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


def test_a_scans_block_longer_than_the_probes_is_priced():
    rank = TrainerRank(build("mamba2", chunk_size=256))
    rank.forward(request(4, 0))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, [request(900, 0)])
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


def prediction_ratio(rank, items, **options):
    next(rank.forward_micro_batches([request(4, 0)], **options))
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, items, **options)
    return stats.estimated_required_bytes / 1.1 / tracker.peak_bytes


@pytest.mark.parametrize("no_grad", [False, True])
@pytest.mark.parametrize("fields", [{}, {"entropy": True}, {"top_k": 2}], ids=str)
@pytest.mark.parametrize("option", ["target_modules", "modules_to_save"])
def test_a_head_with_an_adapter_is_measured(option, fields, no_grad):
    model = with_lora(build("llama", vocab_size=32_000), **{option: ["lm_head"]})
    ratio = prediction_ratio(TrainerRank(model), [request(300, 0, **fields)], no_grad=no_grad)
    assert ratio == pytest.approx(1, abs=0.05)


@pytest.mark.parametrize("top_k", [20, 257])
def test_an_adapted_head_is_not_charged_for_what_only_a_plain_one_saves(top_k):
    model = with_lora(build("llama"), target_modules=["lm_head"])
    ratio = prediction_ratio(TrainerRank(model), [request(300, 0, top_k=top_k)])
    assert ratio == pytest.approx(1, abs=0.05)


def test_many_targets_for_each_row_are_counted(tmp_path):
    for item in (
        [request(300, 0)] * 200,
        request(300, 0, target_tokens=tokens(30_000, 1).view(300, -1)),
    ):
        rank = TrainerRank(build("llama"), log=tmp_path / "log")
        assert prediction_ratio(rank, [item]) > 0.95  # with room for a loss not yet seen
        assert prediction_ratio(rank, [item]) == pytest.approx(1, abs=0.05)
        last = json.loads((tmp_path / "log").read_text().splitlines()[-1])
        assert last["caller_bytes"] < 0.01 * last["peak_bytes"]


def test_unmerging_an_adapter_or_asking_for_input_gradients_is_noticed():
    model = with_lora(build("llama", num_hidden_layers=6), target_modules=r".*\.5\..*_proj")
    rank, items = TrainerRank(model), [request(300, 0)]
    model.merge_adapter()
    with pytest.warns(TrainerRankWarning, match="frozen"):
        train(rank, items)
    for change in (model.unmerge_adapter, model.enable_input_require_grads):
        change()
        assert prediction_ratio(rank, items) == pytest.approx(1, abs=0.05)


def test_wide_outputs_fill_the_budget_once_the_loop_is_seen_to_let_them_go():
    rank, peaks = TrainerRank(with_lora(build("llama", vocab_size=8000))), []
    items = wide_items([10] * 200)
    with cpu_memory_limit(30 * MB), PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches(items):
            sum(output.logits.mean() for output in batch.outputs).backward()
            peaks.append(tracker.child_peak_bytes)
            tracker.reset_child()
    assert max(peaks) > 0.8 * 30 * MB


@pytest.mark.slow
def test_a_huge_item_is_replayed_in_few_children():
    item = [request(8, i) for i in range(1000)]
    [stats] = train(TrainerRank(unchunkable(build("llama")), memory_budget=1.2 * MB), [item])
    assert stats.subforward_count <= 128


def test_a_hook_put_on_the_head_between_calls_is_noticed():
    model = build("llama", vocab_size=8000)
    rank = TrainerRank(model)
    train(rank, [request(9, 0)])
    with model.lm_head.register_forward_hook(lambda *_: None):
        assert prediction_ratio(rank, [request(600, 0)]) == pytest.approx(1, abs=0.05)
