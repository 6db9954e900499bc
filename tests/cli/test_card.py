"""`plan --card`, against real models, a real optimizer and bitsandbytes' own layers."""

import json
import re

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM, BitsAndBytesConfig

from tests.architectures import build
from tests.cli.test_plan import step
from trainer_rank import PeakTracker
from trainer_rank.cli.card import CONTEXT_BYTES, Footprint, parse_card
from trainer_rank.model.four_bits import FourBitLinear, FourBits

GIB = 2**30
WIDER = {"hidden_size": 64, "intermediate_size": 128}


@pytest.fixture
def plan(command, tmp_path):
    """Plans the model in `tmp_path` for a card with so many bytes beside the context."""

    def run(nbytes, *options, text=False):
        card = "--card", CONTEXT_BYTES + nbytes
        status, out, err = command(
            "plan", tmp_path, *card, "--device", "cpu", *options, *([] if text else ["--json"])
        )
        assert not err
        return status, " ".join(out.split()) if text else json.loads(out)

    return run


def load_in_four_bits(folder, dtype=torch.float32, **settings):
    config = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4", **settings)
    return AutoModelForCausalLM.from_pretrained(
        folder, quantization_config=config, device_map="cpu", dtype=dtype
    )


def with_lora(model):
    return get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))


def stored_bytes(model):
    tensors = [*model.parameters(), *model.buffers()]
    for state in filter(None, (getattr(p, "quant_state", None) for p in model.parameters())):
        tensors += [state.absmax, state.code]
        if state.nested:
            tensors += [state.offset, state.state2.absmax, state.state2.code]
    return sum(tensor.nbytes for tensor in tensors)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "nbytes"),
    [([], 2_500_000), (["--lora", "4", "--load-in-4bit", "--bf16"], 800_000)],
    ids=["full", "qlora"],
)
def test_a_job_that_is_said_to_fit_fills_the_card_and_stays_on_it(plan, tmp_path, options, nbytes):
    model = build("llama", attention="sdpa", **WIDER)
    model.save_pretrained(tmp_path)
    status, found = plan(nbytes, *options)
    card = found["card"]
    assert (status, card["fits"], found["limited_by"]) == (0, True, "memory")
    assert card["required_bytes"] <= card["card_bytes"] and not card["needs_fused_optimizer"]
    assert found["budget_bytes"] + sum(found["outside_budget"].values()) == nbytes

    if options:
        model = with_lora(load_in_four_bits(tmp_path))
    trained = [p for p in model.train().parameters() if p.requires_grad]
    optimizer = torch.optim.AdamW(trained, foreach=True)  # the default on a GPU
    with PeakTracker("cpu") as tracker:
        for length in 8, found["longest_sequence"]:
            with torch.autocast("cpu", enabled=found["bf16"]):
                step(model, 2, length, found["budget_bytes"])
            optimizer.step()
    assert 0.75 * nbytes < stored_bytes(model) + tracker.peak_bytes <= nbytes


def test_the_optimizers_step_is_counted_and_must_be_fused_where_it_does_not_fit(plan, tmp_path):
    model = build("llama", hidden_size=128, intermediate_size=512)
    model.config.save_pretrained(tmp_path)
    weight_bytes, peaks = stored_bytes(model), {}
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    for kind in "foreach", "fused":
        with PeakTracker("cpu") as tracker:
            torch.optim.AdamW(model.parameters(), **{kind: True}).step()
        peaks[kind] = 2 * weight_bytes + tracker.peak_bytes

    footprint = Footprint.of(model)
    for kind, nbytes in ("foreach", 6 * weight_bytes), ("fused", 9 * weight_bytes // 2):
        card = footprint.on_card(CONTEXT_BYTES + nbytes, {}, fits=True)
        assert card["needs_fused_optimizer"] == (kind == "fused")
        assert card["required_bytes"] - CONTEXT_BYTES == pytest.approx(peaks[kind], rel=0.01)
    status, said = plan(weight_bytes * 49 // 10, "--length", 16, text=True)
    assert status == 0 and "The optimizer must be fused" in said


def test_a_card_that_is_too_small_is_told_what_would_help(command, tmp_path):
    sizes = {"hidden_size": 4096, "intermediate_size": 14336, "num_hidden_layers": 32}
    heads = {"num_attention_heads": 32, "num_key_value_heads": 8}
    config = {"model_type": "llama", "vocab_size": 128256, **sizes, **heads}  # Llama-3.1-8B
    (tmp_path / "config.json").write_text(json.dumps(config))
    with PeakTracker("cpu") as tracker:
        status, out, err = command("plan", "--card", "12", "gb", tmp_path, "--device", "cpu")
    assert (status, err) == (1, "") and tracker.peak_bytes < 2**20
    said = " ".join(out.split())
    assert "It does not fit on a card of 12.0 GiB" in said
    assert "weights 29.9 GiB optimizer state, for AdamW 59.8 GiB parameter gradients 29.9" in said
    assert "--dtype bfloat16 --lora 16 still needs 17.2 GiB" in said
    assert "--dtype bfloat16 --lora 16 --load-in-4bit leaves 4.2 GiB" in said
    assert "float32, since the model's configuration names no dtype" in said


def test_a_card_that_holds_the_weights_and_no_sequence_gets_advice_that_works(plan, tmp_path):
    model = build("llama", **WIDER)
    model.config.save_pretrained(tmp_path)
    nbytes = Footprint.of(model).least_bytes - CONTEXT_BYTES + 1
    status, found = plan(nbytes)
    card = found["card"]
    assert (status, card["fits"], found["longest_sequence"]) == (1, False, 0)
    assert (
        found["inside_budget"]["activation_bytes"] and card["required_bytes"] > card["card_bytes"]
    )

    options = card["alternatives"][0]["options"]
    status, said = plan(nbytes, *options, "--length", 2000, text=True)
    assert status == 1 and "With sequences of 2,000 tokens, it does not fit" in said
    assert re.search(r"Longest sequence \d{3} tokens .* --lora 16 --load-in-4bit leaves", said)
    assert "TRL loads float32 unless told: give it --dtype bfloat16" in said


def test_trl_does_load_float32_unless_told(tmp_path):
    from trl.trainer.utils import create_model_from_path

    build("llama").bfloat16().save_pretrained(tmp_path)
    assert create_model_from_path(str(tmp_path), device_map=None).dtype == torch.float32


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("qwen3_moe", None),  # its experts are fused
        ("gpt2", None),  # with Conv1D layers, biases and a tied head
        ("llama", {"bnb_4bit_use_double_quant": True, "llm_int8_skip_modules": ["lm_head", "mlp"]}),
    ],
)
@pytest.mark.filterwarnings("ignore:fan_in_fan_out")
def test_four_bit_weights_take_what_bitsandbytes_takes(plan, tmp_path, name, settings):
    build(name).save_pretrained(tmp_path)
    model = load_in_four_bits(tmp_path, torch.bfloat16, **settings or {})
    options = ["--load_in_4bit", "--dtype", "bfloat16"]
    if settings:  # a checkpoint that is quantised already says all that
        model.config.save_pretrained(tmp_path)
        options = []
    _, found = plan(1, "--lora", "4", *options)
    model = with_lora(model)
    assert found["load_in_4bit"]
    assert found["outside_budget"]["weight_bytes"] == stored_bytes(model)
    trained_bytes = sum(p.nbytes for p in model.parameters() if p.requires_grad)
    assert found["inside_budget"]["gradient_bytes"] == trained_bytes


@pytest.mark.parametrize("compute_dtype", [torch.bfloat16, torch.float32])
@pytest.mark.parametrize("nested", [False, True])
def test_a_four_bit_layer_dequantises_as_bitsandbytes_does(compute_dtype, nested):
    from bitsandbytes.nn import Linear4bit

    real = Linear4bit(512, 1024, False, compute_dtype, nested, "nf4").bfloat16().to("cpu")
    dummy = torch.zeros(1024, 512, dtype=torch.bfloat16)
    stand_in = FourBitLinear(dummy, None, FourBits(compute_dtype, nested))
    stand_in.weight = torch.nn.Parameter(dummy, requires_grad=False)

    def peak_bytes(layer):
        rows = torch.ones(32, 512, dtype=torch.bfloat16, requires_grad=True)
        with PeakTracker("cpu") as tracker:
            layer(rows).sum().backward()
        return tracker.peak_bytes

    assert dummy.nbytes < peak_bytes(real) == pytest.approx(peak_bytes(stand_in), rel=0.05)


@pytest.mark.parametrize(
    ("text", "nbytes"),
    [
        *((text, 24 * GIB) for text in ("24GiB", "24GB", "24G", "24", " 24 gb", "24Gi", "24576MB")),
        ("22.5", 45 * GIB // 2),
        ("23028MiB", 23028 * 2**20),
        ("25393692672", 25393692672),  # as torch's total_memory gives it
    ],
)
def test_a_cards_size_is_read_as_people_mean_it(text, nbytes):
    assert parse_card(text) == nbytes
