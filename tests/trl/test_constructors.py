"""Settings that only save memory are accepted, and a refusal comes as soon as it can be known."""

import copy
from functools import partial
from unittest import mock

import pytest
import torch
import transformers
from accelerate import ParallelismConfig
from peft import PromptTuningConfig
from torch.utils.checkpoint import noop_context_fn

from tests.architectures import build
from tests.integrations import trainers as plain
from tests.trl.trainers import assert_same_training, both, config, dataset, load, make, train
from trainer_rank import TrainerRankRuntimeSupportError
from trainer_rank.integrations import trl as ours

ABSENT = "/no/such/model"  # TRL fails on it, so a refusal has come before the loading
KINDS = transformers.AutoModelForCausalLM, transformers.AutoModelForSequenceClassification
REFUSED = partial(pytest.raises, TrainerRankRuntimeSupportError)


def checkpointing(**options):
    return {"gradient_checkpointing": True, "gradient_checkpointing_kwargs": options}


def layer_runs(trainer):
    """Counts the first layer's forwards during a backward, which are its recomputations."""

    def count(*_):
        trainer.recomputations += torch._C._current_graph_task_id() >= 0

    def restart(*_, **__):  # after the probes of the first step
        trainer.recomputations = 0

    trainer.recomputations = 0
    trainer.model.model.layers[0].mlp.register_forward_pre_hook(count)
    trainer.add_callback(
        type("Restart", (transformers.TrainerCallback,), {"on_step_begin": restart})
    )


@pytest.mark.parametrize(
    ("name", "options"),
    [("SFT", {"selective": True}), ("DPO", {"offload": True, "every_n_layers": 2})],
)
def test_settings_that_only_save_memory_are_left_to_the_planner(name, options, tmp_path):
    options = options | {"use_reentrant": False}
    settings = checkpointing(**options) | {"activation_offloading": True}
    settings |= {"auto_find_batch_size": True, "torch_empty_cache_steps": 1}
    settings |= {"output_dir": str(tmp_path), "save_strategy": "steps", "save_steps": 2}
    stock, budgeted = both(name)
    found = train(budgeted, copy.deepcopy(settings), prepare=layer_runs)
    assert_same_training(found, train(stock))
    assert found.trainer.recomputations == 0
    saved = torch.load(tmp_path / "checkpoint-2" / "training_args.bin", weights_only=False)
    for args in (found.trainer.args, saved):
        assert args.activation_offloading
        assert args.gradient_checkpointing_kwargs == options


def test_the_mixin_leaves_offloaded_checkpointing_to_the_planner():
    expected = plain.train(plain.make(transformers.Trainer, build("llama")))
    arguments = checkpointing(offload=True)
    trainer = plain.make(plain.BudgetedTrainer, build("llama"), arguments=arguments)
    plain.assert_same_training(plain.train(trainer), expected)


@pytest.mark.parametrize(
    ("options", "rank_options"),
    [({"context_fn": noop_context_fn}, {}), ({}, {"recompute": "model"})],
    ids=["context_fn", "recompute"],
)
def test_checkpointing_that_the_user_insists_on_stays(options, rank_options):
    arguments = checkpointing(every_n_layers=2, use_reentrant=False, **options)
    trainer = plain.make(
        plain.BudgetedTrainer, build("llama"), arguments=arguments, rank_options=rank_options
    )
    layer_runs(trainer)
    trainer.train()
    assert trainer.recomputations > 0


@pytest.mark.parametrize(
    ("settings", "options", "message"),
    [
        ({"label_smoothing_factor": 0.1}, {}, "label_smoothing_factor"),
        ({}, {"compute_loss_func": print}, "compute_loss_func"),
        ({"optim": "adalomo"}, {}, "LOMO"),
        ({"parallelism_config": ParallelismConfig(tp_size=2)}, {}, "tensor, context"),
        ({}, {"peft_config": PromptTuningConfig(num_virtual_tokens=3)}, "prompt learning"),
    ],
)
def test_a_setting_is_refused_before_the_model_is_loaded(settings, options, message):
    with REFUSED(match=message):
        ours.SFTTrainer(ABSENT, config("SFT", **settings), train_dataset=dataset("SFT"), **options)


@pytest.mark.parametrize(
    ("fsdp_config", "environment", "message"),
    [
        ({"version": 1}, {}, "FSDP1"),
        ({"cpu_offload": True}, {}, "cpu_offload"),
        (None, {"FSDP_VERSION": "1"}, "FSDP1"),
        (None, {"FSDP_VERSION": "2", "FSDP_OFFLOAD_PARAMS": "true"}, "fsdp_offload_params"),
    ],
)
def test_fsdp_on_gpus_is_judged_before_the_model_is_loaded(fsdp_config, environment, message):
    with mock.patch.dict("os.environ", environment, ACCELERATE_USE_FSDP="true"):
        args = config("DPO", fsdp=fsdp_config is not None, fsdp_config=fsdp_config)
        on_gpus = mock.patch.multiple(type(args), world_size=2, device=torch.device("cuda"))
        with on_gpus, REFUSED(match=message):
            ours.DPOTrainer(ABSENT, args=args, train_dataset=dataset("DPO"))


@pytest.mark.parametrize(
    ("rank_options", "message"),
    [
        ({"profile": "."}, "profile must be the path of a regular file"),
        ({"profile": "a.json", "log": "./a.json"}, "must be two files"),
        ({"recompute": "never"}, "recompute must be"),
        ({"offload": "/no/such/folder"}, "does not exist"),
        ({"max_child_tokens": 0}, "max_child_tokens"),
    ],
)
def test_a_bad_rank_option_is_named_before_the_model_is_loaded(rank_options, message):
    with pytest.raises(ValueError, match=message):
        ours.KTOTrainer(ABSENT, train_dataset=dataset("KTO"), rank_options=rank_options)


@pytest.mark.parametrize(
    ("name", "role"), [("DPO", "ref_model"), ("Distillation", "teacher_model")]
)
def test_another_model_that_cannot_run_is_refused_before_the_policy_is_loaded(name, role):
    headless = load(kind=transformers.AutoModel)
    with REFUSED(match="not a decoder with a vocabulary head"):
        both(name)[1](ABSENT, train_dataset=dataset(name), **{role: headless})


@pytest.mark.parametrize("role", ["model", "ref_model"])
def test_weights_that_a_device_map_has_offloaded_are_refused_in_the_constructor(role, tmp_path):
    device_map = {"model": "cpu", "lm_head": "disk"}
    offloaded = load(device_map=device_map, offload_folder=tmp_path)
    with REFUSED(match="offloads weights"):
        make(ours.DPOTrainer, **{role: offloaded})
