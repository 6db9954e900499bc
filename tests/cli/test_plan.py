"""What `plan` says from dummy weights is then done with a real model, under a real limit."""

import json
import re
from functools import partial

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForImageTextToText

from tests.architectures import VOCAB, build
from trainer_rank import ForwardInput, PeakTracker, TrainerRank, TrainerRankMemoryError
from trainer_rank.carry.offload import Offload
from trainer_rank.cli.capacity import Capacity
from trainer_rank.cli.card import Footprint
from trainer_rank.cli.plan import plan_request
from trainer_rank.model.from_config import read_config, with_dummy_weights
from trainer_rank.testing import cpu_memory_limit

pytestmark = pytest.mark.filterwarnings("ignore:.*runs as padded rows", "ignore:fan_in_fan_out")


@pytest.fixture
def plan(command, tmp_path):
    def run(model, budget, *options):
        model.config.save_pretrained(tmp_path)
        status, out, err = command(
            "plan", tmp_path, "--budget", budget, "--device", "cpu", "--json", *options
        )
        assert (status, err) == (0, "")
        return json.loads(out)

    return run


def step(model, count, length, budget=None, **options):
    """Its micro-batches' stats, and its peak."""
    model.zero_grad()
    tokens = torch.randint(VOCAB, (count, length), generator=torch.Generator().manual_seed(0))
    tokens[:, 0] = torch.arange(count)  # no shared prefix
    requests = [ForwardInput(input_tokens=row, target_tokens=row) for row in tokens]
    rank, stats = TrainerRank(model, memory_budget=budget, **options), []
    with cpu_memory_limit(budget or 2**40), PeakTracker("cpu") as tracker:
        for batch in rank.forward_micro_batches(requests):
            (-sum(output.target_logprobs.sum() for output in batch.outputs) / count).backward()
            stats.append(batch.stats)
    return stats, tracker.peak_bytes


@pytest.mark.parametrize(
    ("name", "options", "budget"),
    [
        ("llama", [], 700_000),
        ("llama", ["--lora", "4"], 450_000),
        ("qwen2", ["--checkpointing", "--dtype", "bfloat16"], 500_000),
        ("qwen3", ["--lora", "4", "--checkpointing", "--recompute", "model"], 450_000),
        ("gpt2", [], 700_000),  # with dropout
        ("qwen3_next", [], 1_600_000),  # with recurrent layers
    ],
)
def test_what_is_said_to_fit_does_and_half_as_much_again_does_not(plan, name, options, budget):
    model = build(name, attention="sdpa").train()
    found = plan(model, budget, *options)
    if "bfloat16" in options:
        model.bfloat16()
    if "--checkpointing" in options:
        model.gradient_checkpointing_enable({"use_reentrant": False})
    if "--lora" in options:
        model = get_peft_model(model, LoraConfig(r=4, target_modules="all-linear"))
    run = partial(step, model, recompute=found["recompute"])
    assert found["limited_by"] == "memory"
    assert 0.8 * budget < sum(found["inside_budget"].values()) <= budget

    for batch in found["micro_batches"]:
        count, length = batch["sequences"], batch["length"]
        stats, _ = run(2 * count + 2 if batch["plan"] == "whole" else 2, length, budget)
        for later in stats[1:3]:  # the first measures the loss
            assert later.logical_tokens >= count * length
            assert later.chunk_count or batch["plan"] != "chunked"
            if batch["plan"] == "whole" and later.logical_tokens == count * length:
                assert (later.recomputed_layers, later.chunk_count) == (0, 0)
    assert batch["length"] == found["longest_sequence"]
    if found["longest_sequence_alone"] != found["longest_sequence"]:
        run(1, found["longest_sequence_alone"], budget)

    longer = found["longest_sequence_alone"] * 3 // 2
    with pytest.raises(TrainerRankMemoryError):
        run(1, longer, budget)
    assert run(1, longer)[1] > budget


@pytest.mark.parametrize(
    ("length", "offloads", "saving"),
    [
        (130, False, "recomputed_layers"),
        (400, False, "chunk_count"),
        (900, True, "offloaded_bytes"),
    ],
)
def test_a_request_runs_as_length_says(tmp_path, length, offloads, saving):
    model, budget = build("llama", attention="sdpa", num_hidden_layers=4).train(), 1_200_000
    offload = offloads and tmp_path
    dummy = with_dummy_weights(model.config, torch.device("cpu"))
    capacity = Capacity(dummy, budget, "auto", Offload.parse(offload))
    said = plan_request(capacity, length, later=False)
    [stats], peak_bytes = step(model, 1, length, budget, offload=offload)
    assert said["fits"] and said[saving] and said["relative_time"] > 1
    for name in ("recomputed_layers", "chunk_count", "offloaded_bytes"):
        assert said[name] == getattr(stats, name)
    assert peak_bytes <= said["required_bytes"] == stats.estimated_required_bytes
    assert stats.logical_tokens == length


def test_length_refuses_a_request_only_where_a_run_does():
    """The longest fits by what has been measured, but not with the room for an unknown loss."""
    model, budget = build("bloom").train(), 1_500_000
    dummy = with_dummy_weights(model.config, torch.device("cpu"))
    capacity = Capacity(dummy, budget, "auto", Offload.parse(False))
    longest = capacity.longest_above(0, capacity.kinds[-1], alone=True)
    said = plan_request(capacity, longest, later=False)
    [stats], _ = step(model, 1, longest, budget)
    assert said["fits"] and said["required_bytes"] == stats.estimated_required_bytes

    said = plan_request(capacity, longest * 6 // 5, later=False)
    with pytest.raises(TrainerRankMemoryError) as caught:
        step(model, 1, longest * 6 // 5, budget)
    assert not said["fits"] and said["required_bytes"] == caught.value.predicted_peak_bytes


def test_offloading_lets_a_request_run_that_is_refused_without_it(command, tmp_path):
    build("gpt2").config.save_pretrained(tmp_path)
    options = "plan", tmp_path, "--budget", "700kB", "--device", "cpu", "--length", 512
    without = command(*options, "--offload", "off").out
    assert without.count("is refused") == 2 and "With --offload FOLDER" in without
    words = " ".join(command(*options, "--offload", tmp_path).out.split())
    assert re.search(r"first micro-batch: \d+ chunks of up to \d+ tokens, .*KiB offloaded", words)
    assert "as 1 x 512 512 tokens, in chunks, offloaded" in words and "refused" not in words


def test_gradients_are_inside_the_budget_and_weights_and_optimizer_state_outside(plan):
    # It cannot run in chunks, whose backward has all the gradients after the first of them.
    model = build("bloom", hidden_size=128).train()
    found = plan(model, "4MiB")
    assert not found["can_chunk"]
    step(model, 2, found["longest_sequence"], 4 * 2**20)
    optimizer = torch.optim.AdamW(model.parameters())
    optimizer.step()
    moments = [s[name] for s in optimizer.state.values() for name in ("exp_avg", "exp_avg_sq")]
    assert found["inside_budget"]["gradient_bytes"] == sum(
        p.grad.nbytes for p in model.parameters()
    )
    assert found["outside_budget"] == {
        "weight_bytes": sum(t.nbytes for t in (*model.parameters(), *model.buffers())),
        "optimizer_bytes": sum(moment.nbytes for moment in moments),
    }
    # Here gradients matter: what fits before they exist does not fit beside them.
    with pytest.raises(TrainerRankMemoryError):
        step(model, 2, found["longest_sequence_alone"], 4 * 2**20)


def test_learned_positions_limit_a_sequence_but_not_a_micro_batch(plan, command, tmp_path):
    found = plan(build("gpt2"), "64MiB")
    assert (found["longest_sequence"], found["limited_by"]) == (512, "positions")
    assert found["most_tokens"] > 2048
    out = command("plan", tmp_path, "--budget", "64MiB", "--device", "cpu").out
    words = " ".join(out.split())
    assert "Longest sequence 512 tokens" in words and "has 512 positions" in words
    assert f"Most tokens in a micro-batch {found['most_tokens']:,} tokens" in words
    assert words.index("Outside the budget") < words.index("optimizer state")
    too_long = command("plan", tmp_path, "--budget", "64MiB", "--device", "cpu", "--length", 513)
    assert too_long.status == 1 and "has 512 positions" in too_long.err


@pytest.mark.parametrize(
    ("name", "left_out"),
    [("falcon_h1", ["out_proj"]), ("llama4_text", ["router"]), ("qwen3_moe", [])],
)
def test_a_lora_leaves_out_only_the_layers_that_peft_cannot_adapt(plan, name, left_out):
    model = build(name).train()
    found = plan(model, 3_000_000, "--lora", "4")
    assert found["layers_without_lora"] == left_out
    lora = LoraConfig(r=4, target_modules="all-linear", exclude_modules=left_out or None)
    model = get_peft_model(model, lora)
    assert found["trained_parameters"] == model.get_nb_trainable_parameters()[0]


def test_a_vision_language_model_is_planned_for_text(plan):
    vision = dict(hidden_size=32, intermediate_size=32, num_hidden_layers=1, num_attention_heads=2)
    text = build("llama").config.to_dict()
    config = AutoConfig.for_model("smolvlm", text_config=text, vision_config=vision, pad_token_id=0)
    model = AutoModelForImageTextToText.from_config(config).train()
    found = plan(model, 700_000)
    assert (found["architecture"], found["text_only"]) == (type(model).__name__, True)
    assert step(model, 2, found["longest_sequence"], 700_000)[1] > 525_000
    gradients = [p.grad for p in model.parameters() if p.grad is not None]
    assert Footprint.of(model).gradient_bytes == sum(gradient.nbytes for gradient in gradients)


def test_a_lora_is_suggested_only_where_it_helps(plan, refusal, tmp_path):
    model = build("llama", vocab_size=40_000)
    model.config.save_pretrained(tmp_path)
    assert "--lora" not in refusal("plan", tmp_path, "--budget", "50kB", "--device", "cpu")
    assert "or pass --lora" in refusal("plan", tmp_path, "--budget", "9MB", "--device", "cpu")
    assert plan(model, "9MB", "--lora", "4")["longest_sequence"] >= 128


def test_dummy_weights_take_one_matrix_and_keep_ties():
    config = build("qwen2", num_hidden_layers=8, hidden_size=128, intermediate_size=512).config
    with PeakTracker("cpu") as tracker:
        model = with_dummy_weights(config, torch.device("cpu"))
    assert model.lm_head.weight is model.get_input_embeddings().weight
    assert tracker.peak_bytes < 1.2 * max(p.nbytes for p in model.parameters())


@pytest.mark.pretrained
def test_a_name_on_the_hub_gives_the_models_size_and_type():
    model = with_dummy_weights(
        read_config("HuggingFaceTB/SmolLM2-135M-Instruct"), torch.device("cpu")
    )
    assert sum(p.numel() for p in model.parameters()) == 134_515_008
    assert model.dtype == torch.bfloat16


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ([], "one of the arguments --card --budget is required"),
        (["--card", "24GB", "--budget", "1GiB"], "not allowed with argument --card"),
        (["--card", "A100"], "--card must be one card's memory, such as 24GiB"),
        (["--card", "0"], "--card must be one card's memory, such as 24GiB"),
        (["--card", "4090"], "--card 4090 needs a unit"),
        (["--card", "24GB", "--load_in_4bit"], "Pass --lora too"),
        (["--budget", "lots"], "--budget must be a positive number of bytes"),
        (["--budget", "1GiB", "--lora", "0"], "--lora must be a rank of at least 1"),
        (["--budget", "1GiB", "--length", "0"], "--length must be from 1 to"),
        (["--budget", "1GiB", "--offload", "cpu"], "--offload must be auto, off or an existing"),
        (["--budget", "1GiB", "--device", "gpu"], "--device must be cpu, cuda or cuda:N"),
        (["--budget", "1GiB", "--device", "meta"], "'cpu' and 'cuda' only"),
        (["--budget", "20", "--device", "cpu"], "20 B is too small"),
        (["--budget", "150kB", "--device", "cpu"], "136.9 KiB is parameter gradients"),
    ],
)
def test_a_bad_option_is_one_line(refusal, tmp_path, options, said):
    build("llama").config.save_pretrained(tmp_path)
    assert said in refusal("plan", tmp_path, *options)


def test_a_bad_model_is_one_line(refusal, tmp_path):
    def said(model=tmp_path):
        return refusal("plan", model, "--budget", "1GiB")

    assert "does not exist" in said(tmp_path / "absent")
    (tmp_path / "adapter_config.json").write_text("{}")
    assert "name its base model" in said()
    (tmp_path / "config.json").write_text("{")
    assert "Cannot read the configuration" in said()
    AutoConfig.for_model("t5").save_pretrained(tmp_path)
    assert "'t5' is not a causal LM" in said()
    AutoConfig.for_model("llama", quantization_config={"bits": 4}).save_pretrained(tmp_path)
    assert "quantised" in said()
    eight_bits = {"quant_method": "bitsandbytes", "load_in_8bit": True, "load_in_4bit": False}
    AutoConfig.for_model("llama", quantization_config=eight_bits).save_pretrained(tmp_path)
    assert "quantised with bitsandbytes in 8 bits" in said()


def test_a_model_that_fails_in_its_forward_is_one_line(refusal, tmp_path):
    build("llama").config.save_pretrained(tmp_path)

    def fail(*_):
        raise AttributeError("no dtype")

    with torch.nn.modules.module.register_module_forward_pre_hook(fail):
        said = refusal("plan", tmp_path, "--budget", "1GiB", "--lora", "2")
    assert "does not run with a LoRA on every linear layer: AttributeError('no dtype')" in said


def test_a_models_own_code_is_not_run(refusal, tmp_path):
    config = {"model_type": "own", "auto_map": {"AutoConfig": "own.Config"}}
    (tmp_path / "config.json").write_text(json.dumps(config))
    (tmp_path / "own.py").write_text(f"open({str(tmp_path / 'ran')!r}, 'w')")
    said = refusal("plan", tmp_path, "--budget", "1GiB")
    assert "own code" in said and "trust_remote_code" not in said  # which is no option here
    assert not (tmp_path / "ran").exists()
