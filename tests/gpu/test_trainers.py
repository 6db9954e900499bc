"""TRL's trainers and ours on a GPU, where TRL has a head of its own and accelerate has FSDP2."""

import os

import datasets
import pytest
import torch
import transformers
from accelerate.state import AcceleratorState
from torch.distributed.fsdp import FSDPModule

from tests.distributed.world import World
from tests.gpu.devices import scale, wide_model
from tests.gpu.test_models import relative_errors
from tests.integrations import trainers as mixin
from tests.trl import images
from tests.trl.test_distillation import GivenCompletions, assert_distils_as_stock
from tests.trl.test_images import SHORT
from tests.trl.trainers import NAMES, assert_matches_stock, both, text, train

pytestmark = pytest.mark.gpu

ON_THE_GPU = {"use_cpu": False}


@pytest.fixture(autouse=True)
def _accelerate_forgets_the_device():
    yield
    AcceleratorState._reset_state(reset_partial_state=True)


@pytest.mark.parametrize("name", NAMES)
def test_in_float32_gradients_and_metrics_are_the_stock_ones(name):
    found = assert_matches_stock(name, ON_THE_GPU, peft=name in ("DPO", "GRPO"))
    assert found.trainer.model.device.type == "cuda"


@pytest.mark.parametrize(("name", "family"), [("DPO", "gemma3"), ("GRPO", "qwen2_5_vl")])
def test_with_images_too(name, family):
    settings = ON_THE_GPU | {"max_steps": 1} | (SHORT if name == "GRPO" else {})
    with torch.backends.cudnn.flags(allow_tf32=False):
        assert_matches_stock(name, settings, **images.arguments(name, family))


def test_distillation_is_the_stock_one():
    assert_distils_as_stock(ON_THE_GPU, extend=GivenCompletions)


def test_the_mixin_gives_the_stock_gradients():
    mixin.assert_matches_stock(wide_model("cpu"), None, None, ON_THE_GPU)


def long_rows(name):
    def row(i):
        prompt, good, bad = (text(scale("cuda") * n, i + n) for n in (20 + i, 9 + i, 17 - i))
        rest = {"SFT": {"completion": good}, "DPO": {"chosen": good, "rejected": bad}, "GRPO": {}}
        return {"prompt": prompt} | rest[name]

    return datasets.Dataset.from_list([row(i) for i in range(8)])


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("weights", ["float32", "bfloat16", "four bits"])
def test_under_trls_defaults_we_err_no_more_than_it_does(name, weights, tmp_path):
    """Those are autocast and checkpointing. The truth is the stock trainer's without autocast."""
    wide_model("cuda", torch.bfloat16).save_pretrained(tmp_path)

    def run(kind, bf16=True, **options):
        dtype = torch.bfloat16 if bf16 and weights != "float32" else torch.float32
        loading = {"dtype": dtype, "device_map": "cuda"}
        if weights == "four bits":
            loading["quantization_config"] = transformers.BitsAndBytesConfig(
                load_in_4bit=True, bnb_4bit_quant_type="nf4", bnb_4bit_compute_dtype=dtype
            )
        model = transformers.AutoModelForCausalLM.from_pretrained(tmp_path, **loading)
        settings = ON_THE_GPU | {"bf16": bf16, "gradient_checkpointing": True, "max_steps": 1}
        options |= {"model": model, "train_dataset": long_rows(name)}
        return train(kind, settings, peft=name == "DPO" or weights != "float32", **options)

    def gradient(trained):
        return torch.cat([part.flatten().float() for part in trained.gradients[0].values()])

    stock, budgeted = both(name)
    true = run(stock, bf16=False)
    plain, loose = (run(kind, turns=true.turns) for kind in (stock, budgeted))
    budget_mib = loose.required_mib / 2
    tight = run(budgeted, turns=true.turns, memory_budget=budget_mib * 2**20)
    assert tight.highest("memory_peak_mib") <= budget_mib
    for ours in (loose, tight):
        error, plain_error = relative_errors(*map(gradient, (ours, plain, true)))
        assert error <= 1.5 * plain_error


@pytest.fixture(scope="module")
def world():
    started = World(1, "nccl")
    yield started
    started.stop()


def matches_stock_when_launched(name, sharded):
    AcceleratorState._reset_state(reset_partial_state=True)
    os.environ.pop("ACCELERATE_USE_FSDP", None)
    settings = ON_THE_GPU | ({"fsdp": True} if sharded else {})
    found = assert_matches_stock(name, settings, peft=name == "GRPO")
    assert isinstance(found.trainer.model, FSDPModule) == sharded


@pytest.mark.parametrize("name", ["SFT", "DPO", "GRPO"])
@pytest.mark.parametrize("sharded", [False, True], ids=["DDP", "FSDP2"])
def test_a_world_of_one_gives_the_stock_gradients_and_metrics(world, name, sharded):
    world.run(matches_stock_when_launched, name, sharded)
