"""The time model, and the plans that it chooses, against a toy model of memory."""

from dataclasses import dataclass, field, replace

import numpy as np
import pytest

from tests.planning.test_planning import distinct, distinct_items, make_items, plans
from trainer_rank.planning.batching import Queue, plan_micro_batch
from trainer_rank.planning.chunks import cut_into_chunks
from trainer_rank.planning.item import Cuts, plan_item
from trainer_rank.planning.plan import Child, EncoderPlan, Estimate, TimeModel, requests_to_encode
from trainer_rank.planning.tree import PackingOptions, PrefixIndex
from trainer_rank.requests import Media, MediaContent

LAYERS = 10
LORA = TimeModel(layers=LAYERS, trained_row=0)


@dataclass
class LayerCost:
    """For each row a layer saves 10 bytes, or 1 if it is recomputed, and works in 10 more. A
    chunked tree carries `state` bytes for each position of its longest request."""

    time: TimeModel = LORA
    recomputable_layers: int = LAYERS
    can_chunk: bool = True
    offload_limit_bytes: int = 0
    state: int = 5
    floors: set = field(default_factory=set)  # plans that were seen to take far more
    estimates: int = 0
    trees: set = field(default_factory=set)  # the real model works out each of these once
    loss: int = 0

    def estimate(self, children):
        self.estimates += 1
        self.trees.update(child.tree for child in children)
        level = peak = offloaded = 0
        for child in children:
            rows, layers = child.tree.rows, child.recomputed_layers
            saved = rows * (10 * (LAYERS - layers) + layers) * child.grad
            if child.chunk and child.chunk.index == 0:
                carried = self.state * child.chunk.whole.longest
                level += 0 if child.offloaded else carried
                offloaded += carried if child.offloaded else 0
            peak = max(peak, level + saved + 10 * rows)
            level += 0 if child.replayed else saved
        floor = 10**12 if outline(children) in self.floors else 0
        return Estimate(
            peak + self.loss,
            floor,
            loss_bytes=self.loss,
            offloaded_bytes=offloaded,
            lasting_bytes=self.loss,
        )

    @property
    def requests_walked(self):
        return sum(len(tree.requests) for tree in self.trees)


def outline(children):
    return tuple((child.tree.rows, child.replayed, child.recomputed_layers) for child in children)


def plan_of(requests, limit, cost=None, first_fit_wins=False, **packing):
    prefixes = PrefixIndex(requests, PackingOptions(**{"packed": True, **packing}))
    cost = cost or LayerCost()
    return plan_item(0, requests, prefixes, cost, limit, first_fit_wins=first_fit_wins)


def one_request(length, grad=True):
    return make_items([[1] * length], grad=grad)[0]


def conversation(turns):
    return make_items([[0] * 10 * (turn + 1) + [1] * 8 for turn in range(turns)])[0]


def tree_of(requests):
    [tree] = PrefixIndex(requests, PackingOptions(True)).trees(requests)
    return tree


def test_a_replay_takes_as_long_as_recomputing_every_layer():
    tree = tree_of(one_request(100))
    forward = LORA.of([Child(tree_of(one_request(100, grad=False)))])
    plain = LORA.of([Child(tree)])
    assert plain == LORA.work([tree]) + LORA.overhead
    assert LORA.of([Child(tree, replayed=True)]) == plain + forward
    assert LORA.of([Child(tree, recomputed_layers=LAYERS // 2)]) == plain + forward // 2


def test_chunks_attend_to_as_many_keys_as_their_tree():
    tree, time = tree_of(conversation(7)), TimeModel(row=0, trained_row=0, overhead_rows=0)
    prefixes = {tuple(r.tokens[: n + 1]) for r in tree.requests for n in range(len(r.tokens))}
    assert tree.pairs == sum(map(len, prefixes))
    chunks = [Child(chunk.pieces, chunk=chunk) for chunk in cut_into_chunks(tree, 13)]
    assert time.of(chunks) == time.of([Child(tree)]) == 3 * tree.pairs


@pytest.mark.parametrize("layers", [0, 1, 4, 10])
def test_the_fewest_layers_that_fit_are_recomputed(layers):
    limit = 11 * (110 - 9 * layers) * 10
    plan = plan_of(one_request(100), limit, LayerCost(can_chunk=False))
    assert outline(plan.children) == ((100, False, layers),)
    assert not plan.split


def test_what_does_not_fit_with_every_layer_recomputed_runs_in_the_largest_chunks_that_do():
    plan = plan_of(one_request(4000), 1.1 * (5 * 4000 + 110 * 260))
    assert outline(plan.children) == ((160, True, 0), *[(256, True, 0)] * 14, (256, False, 0))
    assert plan.split
    assert plan.describe() == "16 children, 15 replayed, 16 of them chunks, up to 256 tokens"


def test_layers_are_recomputed_inside_chunks_only_when_small_chunks_would_be_slower():
    limit = 1.1 * (5 * 4000 + 110 * 260)
    on_a_gpu = LayerCost(LORA._replace(overhead_rows=512))
    assert plan_of(one_request(4000), limit, on_a_gpu).recomputed_layers == LAYERS


def test_state_is_offloaded_only_if_that_helps_and_there_is_room_for_it():
    def plan(limit, room):
        cost = LayerCost(LORA._replace(moved_row=2**12), offload_limit_bytes=room)
        return plan_of(one_request(4000), limit, cost)

    assert not any(child.offloaded for child in plan(60_000, 20_000).children)
    offloaded = plan(15_000, 20_000)
    assert offloaded.required_bytes <= 15_000
    assert all(child.offloaded for child in offloaded.children)
    refused = plan(15_000, 19_999)
    assert refused.required_bytes > 15_000
    assert not any(child.offloaded for child in refused.children)


def test_trees_without_gradients_are_chunked_first_and_never_replayed():
    requests = [*one_request(3000), *one_request(4000, grad=False)]
    plan = plan_of(requests, 45_000)
    assert plan.required_bytes <= 45_000
    assert all(child.chunk for child in plan.children)
    assert [child.grad for child in plan.children] == sorted(c.grad for c in plan.children)
    assert not any(c.replayed or c.recomputed_layers for c in plan.children if not c.grad)


@pytest.mark.parametrize("packing", [{"packed": False}, {"rope_length_limit": 3999}])
def test_a_tree_that_chunks_would_change_is_not_chunked(packing):
    [child] = plan_of(one_request(4000), 50_000, **packing).children
    assert child.chunk is None


def test_chunks_keep_to_the_cap_and_compute_a_prompt_once():
    [group] = make_items([[0] * 300 + [i + 1] * 20 for i in range(8)])
    plan = plan_of(group, 10**9, max_child_tokens=200)
    assert [child.tree.rows for child in plan.children] == [76, 192, 192]
    assert plan.limited_by == "max_child_tokens"


def test_padded_requests_are_both_replayed_and_recomputed_if_they_must_be():
    [requests] = make_items(distinct(4))
    plan = plan_of(requests, 1.1 * 2000, packed=False)
    assert outline(plan.children) == (*[(100, True, LAYERS)] * 3, (100, False, LAYERS))


@pytest.mark.parametrize("limit", [300_000, 50_000])
def test_a_floor_rules_out_one_plan_and_the_search_goes_on(limit):
    cost, times = LayerCost(), []
    for _ in range(12):
        plan = plan_of(one_request(4000), limit, cost)
        assert plan.required_bytes <= limit
        cost.floors.add(outline(plan.children))
        times.append(LORA.of(plan.children))
    assert times == sorted(times)


def test_a_conversation_never_computes_much_more_than_twice_its_rows():
    requests = conversation(100)
    rows, smallest = tree_of(requests).rows, plan_of(requests, 0).required_bytes
    for limit in np.geomspace(smallest, 121 * rows, 25):
        plan = plan_of(requests, int(np.ceil(limit)))
        assert plan.required_bytes <= np.ceil(limit)
        assert sum(c.tree.rows * (1 + c.replayed) for c in plan.children) <= 2.1 * rows


@pytest.mark.parametrize("can_chunk", [True, False])
@pytest.mark.parametrize("limit", [1000, 70_000, 400_000])
def test_the_search_takes_few_estimates_and_fewer_if_any_fit_will_do(can_chunk, limit):
    requests, full, quick = conversation(300), *(LayerCost(can_chunk=can_chunk) for _ in range(2))
    fastest, first = plan_of(requests, limit, full), plan_of(requests, limit, quick, True)
    assert (fastest.required_bytes <= limit) == (first.required_bytes <= limit) == (limit > 1000)
    assert quick.estimates <= full.estimates < 200


def test_later_searches_for_an_item_cut_nothing_again():
    requests, cost, cuts = conversation(100), LayerCost(), Cuts()
    prefixes, made = PrefixIndex(requests, PackingOptions(True)), []
    for _ in range(2):
        for limit in 0, 20_000, 100_000:
            plan_item(0, requests, prefixes, cost, limit, cuts=cuts)
        made.append(sum(len(tree.requests) > 1 for tree in cost.trees))
    assert made[0] == made[1]


@pytest.mark.parametrize("loss", [0, 10**9])
def test_the_search_for_the_smallest_plan_walks_each_turn_a_few_times(loss):
    for turns in 100, 400:
        cost = LayerCost(loss=loss)
        plan_of(conversation(turns), 0, cost)
        assert cost.requests_walked < 16 * turns
        assert cost.estimates < 80


def test_an_item_is_found_not_to_fit_without_cutting_it_finely():
    cost = LayerCost(offload_limit_bytes=10**9)
    assert plan_of(one_request(50_000), 500, cost, first_fit_wins=True).required_bytes > 500
    assert len(cost.trees) < 10


def test_a_micro_batch_ends_where_a_larger_one_is_no_faster():
    cost = LayerCost(LORA._replace(ample_work=950 * 2 * LORA.row))
    found = plans(make_items(*distinct_items(25)), 10**9, cost)
    assert [len(plan.items) for plan in found] == [10, 10, 5]
    assert [plan.limited_by for plan in found] == ["speed", "speed", "items"]


def test_it_does_not_end_for_speed_where_that_loses_a_shared_prompt():
    rollouts = [[[prompt] * 500 + [9 + i] * 100] for prompt in range(3) for i in range(8)]
    found = plans(make_items(*rollouts), 10**9, LayerCost(LORA._replace(ample_work=1)))
    assert [plan.children[0].tree.rows for plan in found] == [1300] * 3


def test_items_go_together_with_recomputed_layers_if_their_prompt_is_worth_it():
    def batches(prompt_length, limit_rows):
        rollouts = [[[p] * prompt_length + [9 + i] * 100] for p in range(2) for i in range(8)]
        found = plans(make_items(*rollouts), 121 * limit_rows, LayerCost())
        return [(len(plan.items), plan.recomputed_layers) for plan in found]

    assert batches(1000, 1200) == [(8, 5)] * 2
    assert batches(1000, 500) == [(8, 9)] * 2  # each item alone would recompute too
    assert batches(20, 420) == [(4, 0)] * 4


@pytest.mark.parametrize("overhead_rows", [16, 256])
@pytest.mark.parametrize(
    "completion", [lambda *_: 32, lambda *_: 256, lambda p, i: 32 * (p + i + 1)]
)
def test_a_full_micro_batch_ends_between_groups(overhead_rows, completion):
    rollouts = [[[p] * 512 + [20 + i] * completion(p, i)] for p in range(8) for i in range(8)]
    items = make_items(*rollouts)
    rows = tree_of([request for [request] in items]).rows
    cost = LayerCost(LORA._replace(overhead_rows=overhead_rows))
    found = plans(items, 121 * rows // 5, cost)
    assert sum(child.tree.rows for plan in found for child in plan.children) == rows
    assert not any(plan.recomputed_layers for plan in found)
    assert {plan.limited_by for plan in found[:-1]} == {"memory"}


def test_a_group_that_does_not_fit_is_cut_in_the_fewest_parts():
    items = make_items(*([[p] * 500 + [9 + i] * 500] for p in range(2) for i in range(8)))
    found = plans(items, 121 * 3000, LayerCost(recomputable_layers=0))
    assert [len(plan.items) for plan in found] == [5, 3, 5, 3]
    capped = plans(items, 10**9, LayerCost(), max_child_tokens=6000)
    assert [(len(plan.items), plan.limited_by) for plan in capped] == [
        (8, "max_child_tokens"),
        (8, "items"),
    ]


def test_tiny_micro_batches_grow_by_recomputing_where_a_forward_has_a_large_overhead():
    items = make_items(*distinct_items(20, length=20))
    on_a_gpu = LayerCost(LORA._replace(overhead_rows=256))
    assert [len(plan.items) for plan in plans(items, 121 * 40, on_a_gpu)] == [11, 9]
    assert [len(plan.items) for plan in plans(items, 121 * 100, LayerCost())] == [5] * 4


def rollouts_of(prompt_length, *lengths):
    return make_items(*([[0] * prompt_length + [1 + i] * n] for i, n in enumerate(lengths)))


def test_items_that_fit_whole_do_not_join_the_small_chunks_of_a_long_one():
    items, cost = rollouts_of(1000, 2500, *[500] * 40), LayerCost(LORA._replace(overhead_rows=256))
    cost.state, limit = 10, 1.1 * (10 * 3500 + 20 * 32)
    together = sum(cost.time.of(plan.children) for plan in plans(items, limit, cost))
    apart = [plan for part in (items[:1], items[1:]) for plan in plans(part, limit, cost)]
    assert together <= sum(cost.time.of(plan.children) for plan in apart)


def test_a_split_takes_no_more_items_once_their_outputs_make_it_slower():
    class WithOutputs(LayerCost):
        def estimate(self, children):
            estimate = super().estimate(children)
            outputs = 1000 * sum(len(child.requests) for child in children)
            return replace(estimate, peak_bytes=estimate.peak_bytes + outputs)

    items, cost = rollouts_of(4000, *[20] * 16), WithOutputs(LORA._replace(overhead_rows=256))
    limit = 1.1 * (5 * 4020 + 16_000 + 20 * 40)
    assert [len(plan.items) for plan in plans(items, limit, cost)] == [8, 8]


def test_a_long_queue_of_items_that_cannot_be_split_together_is_not_searched():
    class WithALoss(LayerCost):
        def estimate(self, children):
            self.loss = 2000 * sum(len(child.requests) for child in children)
            return super().estimate(children)

    def requests_walked(count):
        groups = [[[0] * 150 + [1 + i] + [1 + j] * 100 for j in range(8)] for i in range(count)]
        items, cost = make_items(*groups), WithALoss(can_chunk=False)
        prefixes = PrefixIndex([r for item in items for r in item], PackingOptions(True))
        plan = plan_micro_batch(Queue(range(count), items, prefixes), cost, 30_000)
        assert plan.split and plan.required_bytes <= 30_000 and plan.items == (0,)
        return cost.requests_walked

    assert requests_walked(40) == requests_walked(2)


@pytest.mark.parametrize(("images", "counts"), [("aaaa", [4]), ("abcd", [1] * 4), ("aabb", [2, 2])])
def test_a_replayed_encoder_joins_only_the_items_of_one_image(images, counts):
    class WithAnEncoder(LayerCost):
        def encoder_plans(self, requests):
            work = 1000 * LORA.row * len(requests_to_encode(requests))
            return [(EncoderPlan.KEPT, 0), (EncoderPlan.REPLAYED, work)]

        def estimate(self, children):
            return super().estimate(children) if children[0].encoder else Estimate(10**12)

    def with_image(request, image):
        content = MediaContent({}, (), b"", image.encode())
        return replace(request, media=Media(content, request.tokens, {}, np.arange(5, 10)))

    items = rollouts_of(10, *[200] * 4)
    items = [[with_image(request, image)] for [request], image in zip(items, images, strict=True)]
    found = plans(items, 121 * 210, WithAnEncoder(recomputable_layers=0))
    assert [len(plan.items) for plan in found] == counts
