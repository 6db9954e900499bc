"""The Gloo cases of `tests/distributed`, on two GPUs over NCCL."""

import pytest

from tests.distributed import test_failures as failures
from tests.distributed import test_fsdp2_passes as passes
from tests.distributed import test_gradients as gradients
from tests.distributed import test_vocab_parallel_head as sharded_head
from tests.distributed.world import World

pytestmark = pytest.mark.two_gpus
engines = pytest.mark.parametrize("engine", ["ddp", "fsdp"])


@pytest.fixture(scope="module")
def ranks():
    world = World(2, "nccl")
    yield world
    world.stop()


@engines
def test_replicated_items_give_the_one_process_gradient(ranks, engine):
    first, second = ranks.run(gradients.replicated, engine)
    assert sorted(first + second) == list(range(9))


@engines
@pytest.mark.parametrize("counts", [(3, 1), (2, 0)], ids=str)
def test_unequal_ranks_make_the_same_collectives(ranks, engine, counts):
    (_, first), (_, second) = ranks.run(gradients.local, engine, counts)
    assert first == second


@pytest.mark.parametrize("head", ["own", "tail"])
def test_fsdp2_with_a_tied_head_and_checkpointing(ranks, head):
    options = dict(head=head, config={"tie_word_embeddings": True}, checkpointing="plain")
    ranks.run(gradients.local, "fsdp", (2, 1), **options)


@engines
def test_one_rank_replays(ranks, engine):
    first, second = ranks.run(gradients.one_rank_replays, engine)
    assert first > second == 0


@engines
@pytest.mark.parametrize("case", [gradients.two_calls, gradients.ignored_targets])
def test_gradients_add_up(ranks, engine, case):
    ranks.run(case, engine)


@engines
def test_forward_and_its_backward(ranks, engine):
    ranks.run(gradients.forward, engine, "local")


@engines
def test_a_forward_that_fails_halfway_on_one_rank_raises_on_both(ranks, engine):
    ranks.run(failures.failed_forward, engine, 33)


@pytest.mark.parametrize("in_backward", [False, True])
def test_a_rank_that_fails_finishes_the_collectives_that_were_prefetched(ranks, in_backward):
    ranks.run(passes.failing_among_prefetches, "fsdp", in_backward)


def test_a_head_that_is_sharded_by_vocabulary(ranks):
    ranks.run(sharded_head.every_output, "cuda")
