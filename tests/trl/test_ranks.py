"""Our trainers against TRL's, on two Gloo ranks under the DDP or FSDP2 that accelerate sets up."""

import functools
import gc
import os
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import transformers
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule
from torch.nn.parallel import DistributedDataParallel

from tests.distributed.world import World
from tests.integrations import trainers as plain
from tests.integrations.test_trainer_ranks import use_fsdp
from tests.model.test_compiled import Backend
from tests.reference import assert_same_gradients
from tests.trl.test_distillation import GivenCompletions, assert_distils_as_stock
from tests.trl.test_lookahead import batches, clamp_between_batches
from tests.trl.test_refusals import adding
from tests.trl.test_tools import ScriptedTurns, train_with_tools
from tests.trl.trainers import (
    SCRATCH,
    assert_matches_stock,
    assert_resumes_as_stock,
    assert_same_training,
    both,
    dataset,
    load,
    make,
    saved,
    scratch,
    train,
)
from trainer_rank import TrainerRankRuntimeSupportError, TrainerRankWarning

ACCUMULATING = {"per_device_train_batch_size": 6, "gradient_accumulation_steps": 2}
ONE_STEP = {"max_steps": 1}
EVALUATING = {"eval_strategy": "steps", "eval_steps": 2}


@pytest.fixture(scope="module")
def on_two_ranks():
    world = World(2)  # of its own, because accelerate's state is global
    for seed in (0, 1):
        saved("llama", seed)
    yield functools.partial(world.run, afresh, str(scratch()))
    world.stop()


def afresh(folder, case, *args, **kwargs):
    os.environ[SCRATCH] = folder
    AcceleratorState._reset_state(reset_partial_state=True)
    gc.freeze()  # as in conftest.py
    return case(*args, **kwargs)


class Sharded:
    """Sets FSDP2 up as early as on a GPU, so that TRL shards a separate reference model too."""

    def create_accelerator_and_postprocess(self):
        super().create_accelerator_and_postprocess()
        use_fsdp(self)


def matches_stock(name, settings, peft, sharded):
    found = assert_matches_stock(
        name,
        settings,
        peft=peft,
        extend=Sharded if sharded else None,
        train_dataset=dataset(name, 36),
        eval_dataset=dataset(name, 16),
        fraction=0.6,
    )
    trainer = found.trainer
    assert isinstance(trainer.model_wrapped, FSDPModule if sharded else DistributedDataParallel)
    assert isinstance(getattr(trainer, "ref_model", None), FSDPModule) == (
        sharded and name == "DPO"
    )
    return found.highest("memory_peak_mib")


@pytest.mark.parametrize(
    ("name", "settings", "peft"),
    [
        ("SFT", ACCUMULATING | EVALUATING, False),
        ("SFT", ONE_STEP | {"average_tokens_across_devices": False}, True),
        ("DPO", ACCUMULATING | EVALUATING, True),
        ("KTO", ONE_STEP, False),
        ("GRPO", ACCUMULATING | ONE_STEP | {"top_entropy_quantile": 0.5}, True),
        ("Reward", ONE_STEP, False),
    ],
    ids=["SFT", "SFT with a count for each rank", "DPO", "KTO", "GRPO", "Reward"],
)
@pytest.mark.slow
def test_ddp_gives_the_stock_gradients_and_metrics(on_two_ranks, name, settings, peft):
    first, second = on_two_ranks(matches_stock, name, settings, peft, sharded=False)
    assert first == second


@pytest.mark.parametrize(
    ("name", "settings", "peft"),
    [
        ("SFT", ACCUMULATING | EVALUATING, False),
        ("DPO", ACCUMULATING | EVALUATING, False),
        ("GRPO", ONE_STEP, True),
        ("Reward", ONE_STEP, False),
    ],
    ids=["SFT", "DPO", "GRPO", "Reward"],
)
@pytest.mark.slow
def test_fsdp2_gives_the_stock_gradients_and_metrics(on_two_ranks, name, settings, peft):
    first, second = on_two_ranks(matches_stock, name, settings, peft, sharded=True)
    assert first == second


class ChangesLaterOnOneRank:
    def compute_loss(self, *args, **kwargs):
        loss = super().compute_loss(*args, **kwargs)
        return loss.square() if self.state.global_step and dist.get_rank() else loss


def trains_unevenly(*bases):
    """The second rank cuts its rows into more micro-batches than the first."""
    stock, budgeted = both("SFT", type("Uneven", (*bases, ChangesLaterOnOneRank), {}))
    settings, data = batches(4, 2, learning_rate=0.001), dataset("SFT", 32)
    options = {"max_child_tokens": 100 if dist.get_rank() else 250}
    found = train(budgeted, settings, train_dataset=data, rank_options=options)
    assert_same_training(found, train(stock, settings, train_dataset=data))
    return [
        record["outcome"] for record in found.records if record["step"] == 2 and record["items"]
    ]


@pytest.mark.slow
@pytest.mark.parametrize("bases", [(), (Sharded,)], ids=["DDP", "FSDP2"])
def test_one_rank_has_more_micro_batches_and_mends_its_gradient(on_two_ranks, bases):
    first, second = on_two_ranks(trains_unevenly, *bases)
    assert "returned" in second
    if not bases:  # under FSDP2 each batch of a subclass runs alone, and all ranks join a forward
        assert set(first) == {"completed"}
        assert len(first) < second.count("completed")


def summed_copies(kind, prepare):
    """For each step, how many times the gradients' size is all-reduced. The steps have three
    batches, three and two."""
    summed, all_reduce = [], dist.all_reduce

    def counting(tensor, *args, **kwargs):
        if tensor.is_floating_point() and tensor.numel() > 8:  # the rest are counts and metrics
            summed[-1] += tensor.numel()
        return all_reduce(tensor, *args, **kwargs)

    class NextStep(transformers.TrainerCallback):
        def on_step_begin(self, *_, **__):
            summed.append(0)

    def run(kind):
        settings = batches(1, 3, max_steps=3)
        if hasattr(kind, "_name"):
            trainer = make(kind, settings)
        else:
            trainer = plain.make(
                kind, load(), data=plain.examples(range(9, 25)), arguments=settings
            )
        if prepare is not None:
            prepare(trainer)
        trainer.add_callback(NextStep())
        return plain.train(trainer)

    stock, ours = both(kind) if kind != "mixin" else (transformers.Trainer, plain.BudgetedTrainer)
    with mock.patch.object(dist, "all_reduce", counting):
        summed.append(0)
        found = run(ours)
    plain.assert_same_training(found, run(stock))
    size = sum(gradient.numel() for gradient in found.gradients[0].values())
    return [count / size for count in summed[2:4]]  # the first step also warms the group up


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "prepare"),
    [
        ("SFT", None),
        ("SFT", clamp_between_batches),
        ("SFT", plain.clamp_gradients),
        ("mixin", None),
    ],
    ids=["together", "one by one", "hooks", "mixin"],
)
def test_ddp_sums_the_gradients_once_a_step(on_two_ranks, kind, prepare):
    assert list(on_two_ranks(summed_copies, kind, prepare)) == [[1, 1], [1, 1]]


def distils_as_stock(sharded):
    """The head is trained, and the ranks' rows differ in length."""
    extend = type("Distils", (*[Sharded] * sharded, GivenCompletions), {})
    settings = {"per_device_train_batch_size": 3}
    loose, _ = assert_distils_as_stock(settings, extend=extend, fraction=0.6 if sharded else None)
    [teacher] = loose.trainer.teacher_models.values()
    assert isinstance(teacher, FSDPModule) == sharded
    assert all(parameter.grad is None for parameter in teacher.parameters())
    assert loose.highest("micro_batches") > 1
    if not sharded:  # a head whose weight is computed
        model = load()
        torch.nn.utils.parametrizations.weight_norm(model.lm_head)
        assert_distils_as_stock(settings, extend=extend, model=model)


@pytest.mark.slow
@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_distillation_gives_the_stock_gradients_and_metrics(on_two_ranks, sharded):
    on_two_ranks(distils_as_stock, sharded)


class ShardedWithTools(Sharded, ScriptedTurns):
    pass


def one_rank_calls_tools():
    """The stock trainer would hang under FSDP2, so it runs under DDP."""
    expected = train_with_tools(both("GRPO", ScriptedTurns)[0])
    AcceleratorState._reset_state(reset_partial_state=True)
    found = train_with_tools(both("GRPO", ShardedWithTools)[1])
    assert isinstance(found.trainer.model, FSDPModule)
    assert_same_training(found, expected)
    return [(record["rank"], record["items"]) for record in found.passes("sampling")]


@pytest.mark.slow
def test_under_fsdp2_a_rank_without_tool_calls_joins_the_others_turns(on_two_ranks):
    assert list(on_two_ranks(one_rank_calls_tools)) == [[(0, 3)], []]


def compiles_sharded_layers():
    stock, budgeted = both("SFT", Sharded)
    expected, backend, compile_ = train(stock, ONE_STEP), Backend(), torch.compile
    AcceleratorState._reset_state(reset_partial_state=True)
    with mock.patch("torch.compile", lambda *a, **k: compile_(*a, **k | {"backend": backend})):
        assert_same_training(train(budgeted, ONE_STEP | {"torch_compile": True}), expected)
    assert backend.runs


@pytest.mark.slow
def test_torch_compile_under_fsdp2(on_two_ranks):
    on_two_ranks(compiles_sharded_layers)


def resumes_as_stock(folder):
    # With several ranks, transformers 5.17 loads its optimizer to a device that torch cannot find.
    torch.serialization.register_package(
        0, lambda _: None, lambda storage, device: storage if device == "cpu:0" else None
    )
    assert_resumes_as_stock("DPO", folder)


@pytest.mark.slow
def test_resuming_under_ddp(on_two_ranks, tmp_path):
    on_two_ranks(resumes_as_stock, tmp_path)


class Samples:
    """Each rank generates, and scores, a different number of times."""

    def compute_loss(self, model, inputs, **options):
        count, prompt = 1 + 2 * dist.get_rank(), inputs["input_ids"][:1, :5]
        sample = self.model.generate(prompt, min_new_tokens=count, max_new_tokens=count)
        with torch.no_grad():
            losses = [
                self.model(sample, labels=sample, fused_lm_head=True).loss for _ in range(count)
            ]
        return sum(losses) * super().compute_loss(model, inputs, **options)


def generates_in_its_loss():
    with pytest.warns(TrainerRankWarning, match="That forward is the stock one"):
        assert_matches_stock("SFT", ONE_STEP, extend=Samples, fraction=None)


@pytest.mark.slow
def test_calls_without_gradients_do_not_make_the_ranks_meet(on_two_ranks):
    on_two_ranks(generates_in_its_loss)


def packs_a_sharded_hybrid():
    warnings.filterwarnings("ignore", "In the stock Trainer, a flattened", TrainerRankWarning)
    stock, budgeted = both("SFT", Sharded)
    settings, data = ONE_STEP | {"per_device_train_batch_size": 4}, dataset("SFT", 8)
    expected = train(stock, settings, "qwen3_5_text", train_dataset=data)
    settings |= {"padding_free": True, "max_length": None}
    found = train(budgeted, settings, "qwen3_5_text", train_dataset=data)
    assert_same_gradients(*found.gradients, *expected.gradients)


@pytest.mark.slow
def test_fsdp2_outlives_a_layout_that_the_models_own_forward_refuses(on_two_ranks):
    saved("qwen3_5_text")
    on_two_ranks(packs_a_sharded_hybrid)


def one_rank_has_images(peft):
    prepare = adding(pixel_values=torch.ones(8, 3)) if dist.get_rank() else None
    with pytest.raises(TrainerRankRuntimeSupportError, match="pixel_values"):
        train(both("DPO")[1], peft=peft, prepare=prepare)


@pytest.mark.slow
@pytest.mark.parametrize("peft", [True, False])
def test_one_ranks_refusal_is_raised_on_all(on_two_ranks, peft):
    on_two_ranks(one_rank_has_images, peft)
