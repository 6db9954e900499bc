"""What differs among releases of torch: private names that go, and settings that come."""

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import MixedPrecisionPolicy

from tests.distributed.engines import (
    assert_usable,
    in_second_layer,
    is_last,
    loss_of,
    pair,
    ragged,
    train,
    whole_gradients,
)
from tests.reference import assert_same_gradients, plain_output, request, tokens
from tests.test_missing_names import hidden, refused
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.utils.private_names import Feature


def on_ranks():
    (replicated, twin), (sharded, sharded_twin) = pair("ddp"), pair("fsdp")
    state = sharded._get_fsdp_state()
    with hidden(torch, "distributed.Reducer._reset_state"):
        with refused(replicated, Feature.DDP, "_reset_state"):
            train(TrainerRank(replicated), ragged(2))
        assert_usable(sharded, sharded_twin, TrainerRank(sharded, data="local"))
    sharded.zero_grad()
    # One is first used in a backward, one only after an error, and one in each forward.
    for owner, name in [
        (type(state), "_pre_backward"),
        (state._state_ctx, "iter_forward_root"),
        (state, "_states_to_forward_prefetch"),
    ]:
        with hidden(owner, name):
            with refused(sharded, Feature.FSDP2, name):
                train(TrainerRank(sharded), ragged(2))
            assert_usable(replicated, twin, TrainerRank(replicated, data="local"))


def test_without_a_name_of_one_engines_the_other_still_trains(two):
    two.run(on_ranks)


def custom_all_reduce():
    model, twin = pair("hybrid")
    sizes = []

    def all_reduce(tensor, group, op, async_op=False):
        sizes.append(tensor.numel())
        return dist.all_reduce(tensor, op, group, async_op)

    for unit in (model, *model.model.layers):
        unit.set_custom_all_reduce(all_reduce)
    rank = TrainerRank(model, data="local")
    assert_usable(model, twin, rank)
    assert len(sizes) == 3  # one for each unit, and none for a probe

    def fail_in_backward(_rows, output):
        output.register_hook(lambda _: 1 / 0)

    with (
        in_second_layer(model, fail_in_backward),
        pytest.raises(ZeroDivisionError if is_last() else RuntimeError, match="division by zero"),
    ):
        train(rank, ragged(1))
    assert_usable(model, twin, rank)


@pytest.mark.torch_2_16
def test_a_custom_all_reduce_is_used_and_a_failed_rank_joins_it(two):
    two.run(custom_all_reduce)


def manual_finalization():
    model, twin = pair("fsdp")
    model.set_manual_backward_finalization(True)
    rank = TrainerRank(model, data="local")
    assert_usable(model, twin, rank)
    model(tokens(6, 1)[None]).logits.sum().backward()
    with pytest.raises(TrainerRankRuntimeSupportError, match="finalize_backward"):
        train(rank, ragged(1))
    model.finalize_backward()
    assert_usable(model, twin, rank)

    model.set_keep_unsharded_storage(True)
    with pytest.raises(TrainerRankRuntimeSupportError, match="set_keep_unsharded_storage"):
        train(rank, ragged(1))


@pytest.mark.torch_2_16
def test_manual_finalization_is_left_to_the_users_own_backwards(two):
    two.run(manual_finalization)


def precision_by_parameter():
    def norms_stay(parameter):
        return parameter.dtype if parameter.dim() == 1 else None

    policy = MixedPrecisionPolicy(torch.bfloat16, torch.float32, param_dtype_override_fn=norms_stay)
    (model, _), (reference, _) = (pair("fsdp", head="own", mp_policy=policy) for _ in range(2))
    item = [request(20, 2 * dist.get_rank() + seed) for seed in (1, 2)]
    with torch.autocast("cpu", torch.bfloat16):
        loss = loss_of([[plain_output(reference, asked) for asked in item]])
    (loss * dist.get_world_size()).backward()
    with torch.autocast("cpu", torch.bfloat16):
        [(_, stats)] = train(TrainerRank(model, data="local", max_child_tokens=20), [item])
    assert stats.subforward_count == 2
    assert_same_gradients(whole_gradients(model), whole_gradients(reference), 0.05)


@pytest.mark.torch_2_16
def test_each_parameter_may_have_a_precision_of_its_own(two):
    two.run(precision_by_parameter)
