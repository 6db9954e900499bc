"""Real losses: measured before they are trusted, and learned from when they fail."""

import contextlib
import gc
import json
import random
import threading
from dataclasses import replace

import pytest
import torch

from tests.architectures import build
from tests.losses import LOSSES, WIDE_VOCABULARY, Body, teacher_model
from tests.reference import (
    allocate,
    group,
    in_children,
    request,
    take_gradients,
    tokens,
    train,
    unchunkable,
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
ITEMS = [request(20 + i % 7, i) for i in range(100)]


def ragged(rng, count, fields):
    lengths = (min(250, 2 + round(rng.lognormvariate(3.2, 0.9))) for _ in range(count))
    return [[request(length, rng.getrandbits(20), **fields)] for length in lengths]


@pytest.mark.parametrize("name", LOSSES)
def test_a_loss_stays_inside_a_small_device_from_cold_and_with_new_lengths(name):
    rng, loss = random.Random(0), LOSSES[name]
    rank = TrainerRank(build("llama", vocab_size=WIDE_VOCABULARY, num_hidden_layers=1))
    teacher_model()
    for _ in range(3):
        items = ragged(rng, 60, loss.fields or {})
        body = Body(width=max(len(item.input_tokens) for [item] in items))
        with cpu_memory_limit(18 * MB), PeakTracker("cpu") as tracker:
            for batch in rank.forward_micro_batches(items):
                loss.function(body, batch.inputs, batch.outputs).backward()
    assert tracker.peak_bytes > 6 * MB


def test_a_teacher_that_was_measured_without_padding_has_room_for_its_mask():
    loss, rank = LOSSES["padded teacher"], TrainerRank(build("llama", num_hidden_layers=1))
    teacher_model()
    with cpu_memory_limit(90 * MB):
        for lengths in ([2400], [2400, 2300, 2200]):
            for batch in rank.forward_micro_batches(
                [[request(n, n)] for n in lengths], no_grad=True
            ):
                loss.function(None, batch.inputs, batch.outputs)
    assert len(batch.indices) == 1


def test_an_item_whose_loss_may_not_fit_leaves_it_all_the_room_that_it_can():
    rank = TrainerRank(build("qwen3_next", attention="eager"))
    items = [
        [request(2, 0, logits=True)],
        [request(200 + 10 * i, i, logits=True) for i in range(8)],
    ]
    with cpu_memory_limit(27 * MB):
        for batch in rank.forward_micro_batches(items):
            LOSSES["Jensen-Shannon"].function(None, batch.inputs, batch.outputs).backward()
    assert batch.stats.replayed_count == batch.stats.subforward_count > 1


def test_a_conversation_whose_loss_may_not_fit_does_not_compute_its_history_for_each_turn():
    rank, history = TrainerRank(build("llama", max_position_embeddings=1024)), tokens(600, 0)
    turns = [ForwardInput.from_completion(history[:n], tokens(8, n)) for n in range(10, 601, 10)]
    train(rank, [group(10, [8, 8], 1)], lambda _: allocate(MB / 4))
    rank.memory_budget = 8 * MB
    [stats] = train(rank, [turns])
    assert stats.packed_tokens < 2 * (600 + 60 * 8)
    assert stats.estimated_required_bytes < rank.memory_budget / 2


def test_a_loss_in_tiles_lets_micro_batches_grow_on_a_small_device():
    rank, sizes = TrainerRank(with_lora(build("llama", vocab_size=8000))), []
    items = [request(40, i, hidden_states=True) for i in range(60)]
    with cpu_memory_limit(16 * MB):
        for batch in rank.forward_micro_batches(items):
            hidden = torch.cat([output.hidden_states for output in batch.outputs])
            rank.map_logits(lambda logits: logits.logsumexp(-1), hidden).sum().backward()
            sizes.append(len(batch.indices))
    assert sizes[0] == 1 and len(sizes) < 8


def test_a_light_loss_costs_one_small_micro_batch_and_none_later_or_after_a_restart(tmp_path):
    options = dict(profile=tmp_path / "profile", log=tmp_path / "log")
    rank = TrainerRank(build("llama"), **options)
    assert [stats.logical_tokens for stats in train(rank, ITEMS)] == [20, 2275]
    first = json.loads(options["log"].read_text().splitlines()[0])
    assert first["limited_by"] == "loss_unknown"
    longer = [request(100 + i, i) for i in range(50)]
    for warm in (rank, TrainerRank(build("llama"), **options)):
        assert len(train(warm, longer)) == 1


def test_each_kind_of_output_is_measured_alone_before_it_joins_others():
    items = [request(20 + i, i, logits=i % 2 == 1) for i in range(20)]
    assert [stats.logical_tokens for stats in train(TrainerRank(build("llama")), items)][:2] == [
        20,
        21,
    ]


def test_outputs_that_were_measured_apart_are_measured_again_in_one_item():
    rank = TrainerRank(build("llama"))
    for no_grad in (False, True):
        train(rank, ITEMS[:3], no_grad=no_grad)
    pairs = [[item, replace(item, no_grad=True)] for item in ITEMS[:9]]
    assert train(rank, pairs)[0].logical_tokens == 40


def test_a_body_that_skips_the_first_item_has_its_loss_measured_on_the_next():
    rank = TrainerRank(build("llama"))
    with cpu_memory_limit(16 * MB):
        for number, batch in enumerate(rank.forward_micro_batches(ITEMS)):
            if number:
                allocate(MB * len(batch.indices))
                sum(output.target_logprobs.sum() for output in batch.outputs).backward()
    assert number < 20
    never_trains = TrainerRank(build("llama")).forward_micro_batches(ITEMS)
    assert [len(batch.indices) for batch in never_trains] == [1, 1, 1, 97]


def test_memory_that_is_used_after_backward_is_not_hidden_by_the_gradients():
    rank, sizes = TrainerRank(build("llama", vocab_size=20_000)), []
    with cpu_memory_limit(20 * MB):
        for batch in rank.forward_micro_batches(ITEMS):
            sum(output.target_logprobs.sum() for output in batch.outputs).backward()
            allocate(MB * len(batch.indices))
            sizes.append(len(batch.indices))
    assert 8 < max(sizes) < 15


def test_state_that_the_first_body_makes_once_refuses_no_later_call():
    model = build("llama", vocab_size=10_000)
    rank, optimizer = TrainerRank(model), torch.optim.Adam(model.parameters(), foreach=False)
    with cpu_memory_limit(13 * MB):
        for _ in range(3):
            for batch in rank.forward_micro_batches(ITEMS[:4]):
                sum(output.target_logprobs.sum() for output in batch.outputs).backward()
                optimizer.step()
                optimizer.zero_grad()
    assert min(state["step"] for state in optimizer.state.values()) > 3


def test_what_is_allocated_while_a_generator_lies_suspended_is_not_its_loss():
    rank = TrainerRank(build("llama"), memory_budget=8 * MB)
    suspended = rank.forward_micro_batches(ITEMS)
    next(suspended).outputs[0].target_logprobs.sum().backward()
    allocate(9 * MB)
    assert len(train(rank, ITEMS)) < 6


def test_one_item_that_failed_does_not_shrink_micro_batches_of_short_ones():
    def body(batch):
        allocate(200 * max(len(item.input_tokens) for item in batch.inputs) ** 2)

    train(rank := TrainerRank(build("llama")), ITEMS)
    with cpu_memory_limit(16 * MB):
        with pytest.raises(torch.OutOfMemoryError):
            train(rank, [*ITEMS, request(300, 0)], body)
        assert len(train(rank, ITEMS, body)) < 6


def test_an_item_that_shows_nothing_of_the_loss_is_not_the_one_measured():
    nothing = request(5, 0, target_tokens=[-100] * 5, logits=True)
    items = [nothing, *(replace(item, logits=True) for item in ITEMS[:3])]
    batch = next(TrainerRank(build("llama")).forward_micro_batches(items))
    assert batch.indices == [1]


def heavier_at(where, bytes_per_item):
    def body(batch):
        def spike(_=None):
            allocate(bytes_per_item * len(batch.indices))

        if where == "loss":
            spike()
        else:
            batch.outputs[0].target_logprobs.grad_fn.register_hook(lambda *_: spike())

    return body


@pytest.mark.parametrize("where", ["loss", "backward"])
def test_a_body_that_ran_out_of_memory_is_logged_and_the_next_call_fits(where, tmp_path, caplog):
    options = dict(profile=tmp_path / "profile", log=tmp_path / "log")
    model, body = build("llama"), heavier_at(where, MB)
    train(rank := TrainerRank(model, **options), ITEMS)
    with cpu_memory_limit(16 * MB), pytest.raises(torch.OutOfMemoryError):
        train(rank, ITEMS, body)
    assert "The next call plans smaller" in caplog.text
    assert json.loads(options["log"].read_text().splitlines()[-1])["outcome"] == "out_of_memory"
    assert json.loads(options["profile"].read_text())["learned"]["floors"] == []
    for again in (TrainerRank(model, **options), rank):
        with cpu_memory_limit(16 * MB):
            assert 7 < len(train(again, ITEMS, body)) < 30


def test_a_backward_that_ran_out_of_memory_leaves_no_graph_behind():
    rank = TrainerRank(with_lora(build("llama")))
    items = [request(200, 0, hidden_states=True)]

    def step():
        for batch in rank.forward_micro_batches(items):
            [output] = batch.outputs
            value = output.hidden_states.sum()
            value.grad_fn.register_prehook(lambda _: allocate(100 * MB))
            (output.target_logprobs.sum() + value).backward()

    with cpu_memory_limit(20 * MB), PeakTracker("cpu") as tracker:
        with pytest.raises(torch.OutOfMemoryError):
            step()
        gc.collect()
    assert tracker.current_bytes < tracker.peak_bytes / 100


def test_a_loss_that_fails_only_just_is_not_tried_only_just_smaller():
    def body(batch):
        return [allocate(10**4) for _ in range(100 * len(batch.indices))]

    train(rank := TrainerRank(build("llama")), ITEMS)
    with cpu_memory_limit(16 * MB):
        with pytest.raises(torch.OutOfMemoryError):
            train(rank, ITEMS, body)
        train(rank, ITEMS, body)


def test_an_allocation_that_fails_in_the_loops_own_frame_is_noticed_without_a_patch(tmp_path):
    def loop():
        for _ in TrainerRank(build("llama"), log=tmp_path / "log").forward_micro_batches(ITEMS):
            assert "__init__" not in vars(torch.OutOfMemoryError)
            torch.empty(2**60, dtype=torch.uint8)

    with pytest.raises(torch.OutOfMemoryError):
        loop()
    assert json.loads((tmp_path / "log").read_text())["outcome"] == "out_of_memory"


@pytest.mark.parametrize("where", ["loss", "backward"])
def test_a_failure_that_a_finished_backward_has_outlived_changes_nothing(where):
    def make_do(*_):
        with contextlib.suppress(torch.OutOfMemoryError):
            allocate(2**60)

    def body(batch):
        if where == "loss":
            make_do()
        else:
            batch.outputs[0].target_logprobs.grad_fn.register_hook(make_do)

    train(rank := TrainerRank(build("llama")), ITEMS)
    with cpu_memory_limit(16 * MB):
        before = len(train(rank, ITEMS))
        assert [len(train(rank, ITEMS, body)) for _ in range(2)] == [before] * 2


def test_a_loss_that_is_light_up_to_a_size_settles_below_it_and_stays_there():
    def body(batch):
        allocate(2**60 if len(batch.indices) > 30 else 0)

    rank, failures = TrainerRank(build("llama")), []
    for call in range(8):
        try:
            with cpu_memory_limit(16 * MB):
                train(rank, ITEMS, body)
        except torch.OutOfMemoryError:
            failures.append(call)
    assert failures == [0]


def test_an_item_whose_loss_failed_alone_is_refused_first_the_next_time():
    model, items = build("llama"), [*ITEMS[:5], request(300, 0)]
    rank = TrainerRank(model)

    def body(batch):
        allocate(batch.stats.logical_tokens * 10**5)

    with cpu_memory_limit(16 * MB):
        with pytest.raises(torch.OutOfMemoryError):
            train(rank, items, body)
        model.zero_grad()
        with pytest.raises(TrainerRankMemoryError, match="your loss as seen before") as caught:
            train(rank, items, body)
        assert caught.value.refused_indices == (5,)
        assert not take_gradients(model)
        train(rank, items[:5], body)


def test_a_teacher_that_is_refused_in_the_body_makes_the_next_call_smaller():
    teacher = TrainerRank(build("llama", vocab_size=500))

    def body(batch):
        teacher.forward([replace(item, logits=True) for item in batch.inputs], no_grad=True)

    train(rank := TrainerRank(build("llama")), ITEMS)
    teacher.forward(request(99, 0), no_grad=True)
    with cpu_memory_limit(12 * MB):
        with pytest.raises(TrainerRankMemoryError, match="input of forward"):
            train(rank, ITEMS, body)
        train(rank, ITEMS, body)


def test_a_failure_that_the_body_catches_makes_batches_smaller_but_refuses_nothing():
    def skip_what_fails(rank, items, bytes_per_item):
        skipped = 0
        for batch in rank.forward_micro_batches(items, no_grad=True):
            try:
                allocate(bytes_per_item * len(batch.indices))
            except torch.OutOfMemoryError:
                skipped += 1
        return skipped

    rank = TrainerRank(build("llama"))
    with cpu_memory_limit(16 * MB):
        assert skip_what_fails(rank, ITEMS, 0) == 0
        assert skip_what_fails(rank, ITEMS, MB // 4) == 1
        assert skip_what_fails(rank, ITEMS, MB // 4) == 0
        assert [skip_what_fails(rank, ITEMS[:1], 20 * MB) for _ in range(2)] == [1, 1]


@pytest.mark.parametrize("where", ["loss", "forward"])
@pytest.mark.slow
def test_a_call_that_passed_its_budget_is_refused_until_the_profile_is_reset(where):
    model, items = build("llama"), [request(100, 0)]
    options = {}
    if where == "forward":  # chunks or recomputed layers may have a smaller spike, so allow neither
        model, options = unchunkable(model), {"recompute": "model"}
    rank, spikes = TrainerRank(model, memory_budget=8 * MB, **options), [9 * MB]

    def spike(*_):
        allocate(spikes.pop() if spikes else 0)

    rank.forward(items)
    if where == "forward":
        model.register_forward_pre_hook(in_children(spike))
    with pytest.warns(TrainerRankWarning, match="over the memory_budget of 7.6 MiB"):
        train(rank, items, spike)
    for _ in range(40):
        with pytest.raises(TrainerRankMemoryError, match=r"call reset_profile\(\)"):
            train(rank, items)
    rank.reset_profile()
    assert train(rank, items)[0].estimated_required_bytes < MB


def test_a_forward_that_passed_the_budget_is_tried_in_chunks_once_and_then_refused():
    def spike(*_):
        allocate(9 * MB)

    model, items = build("llama"), [request(100, 0)]
    rank = TrainerRank(model, memory_budget=8 * MB)
    rank.forward(items)
    model.register_forward_pre_hook(in_children(spike))
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        [whole], [chunked] = train(rank, items), train(rank, items)
    assert whole.chunk_count == 0 < chunked.chunk_count
    with pytest.raises(TrainerRankMemoryError, match=r"call reset_profile\(\)"):
        train(rank, items)


def test_smaller_micro_batches_do_not_make_an_overrun_be_forgotten():
    def body(batch):
        allocate(9 * MB if batch.stats.logical_tokens >= 100 else 0)

    rank = TrainerRank(build("llama"), memory_budget=8 * MB)
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        train(rank, [request(100, 0)], body)
    for _ in range(70):
        train(rank, [request(60, 0)], body)
    with pytest.raises(TrainerRankMemoryError):
        train(rank, [request(100, 0)], body)


def test_an_overrun_is_dropped_once_as_large_a_micro_batch_has_been_lighter():
    rank, items = TrainerRank(build("llama"), memory_budget=8 * MB), [request(100, 0)]
    with pytest.warns(TrainerRankWarning, match="over the memory_budget"):
        train(rank, items, lambda _: allocate(9 * MB))
    rank.memory_budget = None
    for _ in range(33):
        [stats] = train(rank, items)
    assert stats.estimated_required_bytes < MB


@pytest.mark.parametrize("leaves", [False, True], ids=["completed", "break"])
def test_passing_the_budget_warns_every_time_and_at_the_callers_line(leaves):
    rank = TrainerRank(build("llama"), memory_budget=8 * MB)
    for _ in range(2):
        with pytest.warns(TrainerRankWarning, match="peaked at 9.. MiB") as caught:  # noqa: PT031
            for _ in rank.forward_micro_batches([request(100, 0)]):
                allocate(9 * MB)
                if leaves:
                    break
        assert [warning.filename for warning in caught] == [__file__]
        rank.reset_profile()


def test_room_is_left_for_a_long_item_beside_the_variables_of_the_last_loop_body():
    loss = LOSSES["forward KL"]
    rank = TrainerRank(with_lora(build("llama", vocab_size=WIDE_VOCABULARY)))
    items = [[request(400 if i % 20 == 0 else 20, i, logits=True)] for i in range(60)]
    for _ in range(2):
        body = Body(width=400)
        with cpu_memory_limit(15 * MB):
            for batch in rank.forward_micro_batches(items):
                loss.function(body, batch.inputs, batch.outputs).backward()
    assert body.variables


def test_another_threads_tensors_are_no_correction_to_the_model():
    def prefetch(*_):
        (thread := threading.Thread(target=allocate, args=[16 * MB])).start()
        thread.join()

    model = build("llama")
    train(rank := TrainerRank(model), ITEMS[:1])
    with model.model.layers[1].register_forward_hook(prefetch):
        train(rank, ITEMS[:1])
    assert train(rank, ITEMS[:1])[0].estimated_required_bytes < MB


@pytest.mark.parametrize("restarts", [False, True])
def test_a_cache_that_each_calls_first_loop_body_fills_has_room(restarts, tmp_path):
    """Autocast keeps such a cache of a teacher's weights, for as long as its block lasts."""
    model, options = build("llama", num_hidden_layers=1), {"profile": tmp_path / "profile.json"}
    rank = TrainerRank(model, **options)
    for _ in range(3):
        cache = []
        with cpu_memory_limit(10 * MB):
            for batch in rank.forward_micro_batches(ITEMS, no_grad=True):
                cache = cache or [torch.empty(3 * MB, dtype=torch.uint8)]
                torch.empty(10_000 * batch.stats.logical_tokens, dtype=torch.uint8)
        rank = TrainerRank(model, **options) if restarts else rank
    assert len(batch.indices) > 1


def test_what_only_the_first_call_leaves_alive_costs_later_calls_nothing():
    """An optimizer's state is made once, if the loop body takes the steps."""
    rank, state = TrainerRank(build("llama", num_hidden_layers=1), memory_budget=10 * MB), []
    for _ in range(2):
        for _batch in rank.forward_micro_batches(ITEMS[:20] * 40, no_grad=True):
            state = state or [torch.empty(MB, dtype=torch.uint8)]
    [later] = rank.forward_micro_batches(ITEMS[:1], no_grad=True)
    assert later.stats.estimated_required_bytes < 1.5 * MB


def test_no_item_runs_alone_for_a_loss_that_is_known_to_be_light():
    rank = TrainerRank(build("llama"))
    rank._context = replace(rank._context, loss_is_light=True)
    items = [request(9 + i, i) for i in range(4)]
    assert [batch.indices for batch in rank.forward_micro_batches(items)] == [[0, 1, 2, 3]]
