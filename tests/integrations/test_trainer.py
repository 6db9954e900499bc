"""The mixin trains as the stock `Trainer` does, or refuses by name."""

import json

import pytest
import torch
from peft import AdaLoraConfig, PromptTuningConfig, get_peft_model
from transformers import (
    DataCollatorForLanguageModeling,
    DataCollatorWithFlattening,
    MixtralForCausalLM,
    Trainer,
    default_data_collator,
    masking_utils,
)

from tests.architectures import build
from tests.integrations.trainers import (
    LENGTHS,
    BudgetedTrainer,
    assert_matches_stock,
    assert_same_training,
    examples,
    make,
    padding,
    tokenizer,
    train,
)
from tests.reference import with_lora
from trainer_rank import (
    PeakTracker,
    TrainerRankMemoryError,
    TrainerRankRuntimeSupportError,
    TrainerRankWarning,
)
from trainer_rank.integrations import TrainerRankMixin


@pytest.fixture(scope="module")
def llama():
    return build("llama", attention="sdpa")


def edited(collator, **changes):
    def collate(rows):
        batch = dict(collator(rows))
        return batch | {key: change(batch) for key, change in changes.items()}

    return collate


def positions_from_mask(batch):
    return (batch["attention_mask"].cumsum(1) - 1).clamp(min=0)


def shifted_with_gaps(batch):
    """Not what `labels` would give, so that it shows which of the two was read."""
    targets = torch.nn.functional.pad(batch["labels"][:, 1:], (0, 1), value=-100)
    targets[:, ::4] = -100
    return targets


def first_pad_labelled(batch):
    mask = batch["attention_mask"]
    return batch["labels"].masked_fill((mask == 0) & ((1 - mask).cumsum(1) == 1), 2)


def zeros(batch):
    return torch.zeros_like(batch["input_ids"])


def packed(rows_in_each=3, padding_positions=torch.arange, boundaries_cover_padding=True):
    """Packs as TRL does: rows padded to a multiple, and boundaries padded with repeats."""

    def collate(rows):
        starts = range(0, len(rows), rows_in_each)
        flat = [FLATTEN(rows[start : start + rows_in_each]) for start in starts]
        longest = max(row["input_ids"].shape[1] for row in flat)
        width = longest // 16 * 16 + 16

        def padded(key, fill):
            values = [row[key][0] for row in flat]
            return torch.stack([torch.cat([row, fill(width - len(row)).long()]) for row in values])

        positions = padded("position_ids", padding_positions)
        is_start = positions.flatten() == 0
        ends = [*is_start.nonzero().flatten().tolist(), positions.numel()]
        if not boundaries_cover_padding:
            ends = [*(end for end in ends if end < longest), longest]
        ends = torch.tensor(ends + [ends[-1]] * 5, dtype=torch.int32)
        return dict(
            input_ids=padded("input_ids", torch.zeros),
            labels=padded("labels", lambda count: torch.full([count], -100)),
            position_ids=positions,
            cu_seq_lens_q=ends,
            cu_seq_lens_k=ends,
            max_length_q=width,
            max_length_k=width,
            seq_idx=is_start.cumsum(0).view_as(positions).int() - 1,
        )

    return collate


FLATTEN = DataCollatorWithFlattening()
BATCHES = {
    "left": padding("left"),
    "right, to a multiple": padding(pad_to_multiple_of=16),
    "left, with positions": edited(padding("left"), position_ids=positions_from_mask),
    "flattened": FLATTEN,
    "flattened, with boundaries": DataCollatorWithFlattening(
        return_flash_attn_kwargs=True, return_seq_idx=True
    ),
    "flattened, with a separator": DataCollatorWithFlattening(separator_id=2),
    "packed in one row": packed(),
    "packed in several rows": packed(rows_in_each=2),
    "packed, with padding at position 0": packed(padding_positions=torch.zeros),
    "packed, with unmarked padding at position 1": packed(3, torch.ones, False),
    "shift_labels": edited(FLATTEN, shift_labels=shifted_with_gaps),
    "a label on the first pad": edited(padding(), labels=first_pad_labelled),
    "unused token types": edited(padding(), token_type_ids=zeros),
}


def test_right_padding_with_accumulation_under_a_budget(llama):
    assert len(assert_matches_stock(llama).gradients) == 2


def test_a_long_example_runs_in_chunks_with_recomputed_layers(llama, tmp_path):
    setup, log = (padding(), examples([400, 30])), tmp_path / "log.jsonl"
    assert_matches_stock(llama, *setup, budget_fraction=0.2, rank_options={"log": log})
    records = map(json.loads, log.read_text().splitlines())
    assert any(record["chunk_count"] > 1 and record["recomputed_layers"] for record in records)


def test_the_overflow_debugger_is_not_set_off_by_the_self_check(llama):
    assert_matches_stock(llama, arguments={"debug": "underflow_overflow"}, budget_fraction=None)


@pytest.mark.parametrize("collator", BATCHES.values(), ids=BATCHES)
def test_batches_as_collators_make_them(llama, collator):
    assert_matches_stock(llama, collator, budget_fraction=None)


def test_the_padding_of_a_packed_batch_is_not_computed(llama, tmp_path):
    options = {"log": tmp_path / "log.jsonl"}
    make(BudgetedTrainer, llama, packed(rows_in_each=2), rank_options=options).train()
    records = [json.loads(line) for line in options["log"].read_text().splitlines()]
    assert sum(record["logical_tokens"] for record in records) == sum(LENGTHS)


def test_the_advice_for_a_flattened_batch_with_a_cache_helps(llama):
    with pytest.raises(TrainerRankRuntimeSupportError, match="set use_cache=False"):
        make(BudgetedTrainer, llama, FLATTEN, arguments={"use_cache": True}).train()
    assert train(make(BudgetedTrainer, llama, FLATTEN, arguments={"use_cache": False})).gradients


def test_blocks_of_one_length_need_no_mask(llama):
    assert_matches_stock(llama, default_data_collator, examples([24] * 5), budget_fraction=None)


def test_a_first_label_after_left_padding_is_left_out_and_said(llama):
    def run(kind, side):
        collator = DataCollatorForLanguageModeling(tokenizer(side), mlm=False)
        return train(make(kind, llama, collator, examples(labelled=False)))

    expected = run(Trainer, "right")
    assert_same_training(run(BudgetedTrainer, "right"), expected)
    with pytest.warns(TrainerRankWarning, match="first token after left padding") as said:
        assert_same_training(run(BudgetedTrainer, "left"), expected)
    assert [warning.category for warning in said].count(TrainerRankWarning) == 1


def without_a_count(trainer):
    trainer.model_accepts_loss_kwargs = False


def with_a_model_that_drops_the_count(trainer):
    loss = trainer.model.loss_function
    trainer.model.loss_function = lambda *a, num_items_in_batch=None, **k: loss(*a, **k)


def said_to_be_unscaled(trainer):
    if hasattr(Trainer, "loss_is_scaled_for_ga"):
        trainer.loss_is_scaled_for_ga = False


@pytest.mark.parametrize(
    "prepare", [without_a_count, with_a_model_that_drops_the_count, said_to_be_unscaled]
)
def test_each_way_of_dividing_the_loss(llama, prepare):
    assert_matches_stock(llama, prepare=prepare, budget_fraction=None)


@pytest.mark.parametrize("prepare", [None, without_a_count])
def test_label_smoothing(llama, prepare):
    arguments, budget_fraction = {"label_smoothing_factor": 0.2}, None if prepare else 0.75
    assert_matches_stock(
        llama, arguments=arguments, prepare=prepare, budget_fraction=budget_fraction
    )


@pytest.mark.parametrize("prepare", [None, without_a_count])
def test_a_batch_without_targets_adds_nothing(llama, prepare):
    data = examples([20, 9, 14])
    data[1]["labels"] = [-100] * 9
    arguments = {"per_device_train_batch_size": 1}
    assert_matches_stock(llama, None, data, arguments, prepare=prepare, budget_fraction=None)


@pytest.mark.filterwarnings("ignore:`gradient_checkpointing.*is deprecated")
@pytest.mark.parametrize(
    ("reentrant", "recompute"), [(False, "model"), (True, "model"), (True, "auto")]
)
def test_lora_with_activation_checkpointing(reentrant, recompute):
    arguments = {
        "gradient_checkpointing": True,
        "gradient_checkpointing_kwargs": {"use_reentrant": reentrant},
    }
    model, options = with_lora(build("llama")), {"recompute": recompute}
    assert_matches_stock(model, padding("left"), arguments=arguments, rank_options=options)


@pytest.mark.parametrize("lora", [False, True])
def test_mixed_precision_is_as_near_to_float32_as_the_stock_trainers(llama, lora):
    model = with_lora(build("llama")) if lora else llama

    def first_gradient(trained):
        return torch.cat([gradient.flatten() for gradient in trained.gradients[0].values()])

    exact = first_gradient(train(make(Trainer, model)))
    stock = train(make(Trainer, model, arguments={"bf16": True}))
    found = train(make(BudgetedTrainer, model, arguments={"bf16": True}))
    assert_same_training(found, stock, tolerance=0.05)
    errors = [(first_gradient(trained) - exact).norm() for trained in (found, stock)]
    assert 0.3 * errors[1] < errors[0] < 1.5 * errors[1]


def test_a_gradient_scaler_is_used(llama):
    def scaled(trainer):
        trainer.accelerator.scaler = torch.amp.GradScaler("cpu", init_scale=1024)

    found = assert_matches_stock(llama, prepare=scaled)
    assert found.gradients[0]["lm_head.weight"].norm() > 100


@pytest.mark.filterwarnings("ignore:.*runs as padded rows")
@pytest.mark.parametrize(
    ("name", "collator", "options"),
    [
        (
            "gpt2",
            BATCHES["left, with positions"],
            {"attn_pdrop": 0, "embd_pdrop": 0, "resid_pdrop": 0},
        ),
        ("gemma2", BATCHES["left"], {}),
        ("qwen3_moe", FLATTEN, {}),
        ("lfm2", padding(), {}),
        ("bloom", BATCHES["left"], {}),
    ],
)
def test_other_architectures(name, collator, options):
    assert_matches_stock(build(name, **options), collator, budget_fraction=None)


def test_the_batch_size_does_not_set_the_memory(llama):
    def peak_bytes(kind, size, **options):
        arguments = {"per_device_train_batch_size": size, "gradient_accumulation_steps": 1}
        trainer = make(kind, llama, None, examples([60] * size), arguments, **options)
        with PeakTracker("cpu") as tracker:
            [log] = train(trainer).logs
        return tracker.peak_bytes, log

    budget, _ = peak_bytes(Trainer, 4)
    assert peak_bytes(Trainer, 48)[0] > 8 * budget
    found, log = peak_bytes(BudgetedTrainer, 48, memory_budget=budget)
    assert 0.8 * found < log["memory_peak_mib"] * 2**20 <= budget  # the batch itself is the rest
    assert log["memory_peak_mib"] <= log["memory_predicted_mib"] <= budget / 2**20


def test_figures_are_logged_with_the_loss_and_options_reach_the_rank(llama, tmp_path):
    options = {"log": tmp_path / "log.jsonl", "max_child_tokens": 1}
    trainer = make(BudgetedTrainer, llama, rank_options=options, eval_dataset=examples())
    logs = train(trainer).logs
    trainer.evaluate()
    assert [log for log in trainer.state.log_history if "micro_batches" in log] == logs
    records = [json.loads(line) for line in options["log"].read_text().splitlines()]
    assert [log["micro_batches"] for log in logs] == [3, 2]
    assert len(records) == len(examples())
    assert json.dumps(trainer.state.log_history)  # checkpoints hold it


def test_a_resumed_run_ends_where_the_stock_one_does(llama, tmp_path):
    expected = make(Trainer, llama)
    expected.train()
    arguments = {"output_dir": tmp_path, "save_strategy": "steps", "save_steps": 1}
    make(BudgetedTrainer, llama, arguments=arguments).train()
    resumed = make(BudgetedTrainer, llama, arguments=arguments)
    resumed.train(resume_from_checkpoint=str(tmp_path / "checkpoint-1"))
    torch.testing.assert_close(resumed.model.state_dict(), expected.model.state_dict())


def with_a_hole(batch):
    return batch["attention_mask"].index_fill(1, torch.tensor([1]), 0)


@pytest.mark.parametrize(
    ("collator", "message"),
    [
        (edited(padding(), labels=lambda b: b["input_ids"]), r"labels\[.*predicted from padding"),
        (edited(padding(), attention_mask=with_a_hole), "padding between its tokens"),
        (edited(padding(), attention_mask=lambda b: torch.ones(3, 1, 9, 9)), "for each query"),
        (edited(padding(), pixel_values=zeros), "has pixel_values.* nor media that this model"),
        (edited(padding(), token_type_ids=lambda b: zeros(b) + 1), "token_type_ids are not all"),
        (edited(FLATTEN, attention_mask=lambda b: zeros(b) + 1), "attends across"),
        (edited(FLATTEN, position_ids=lambda b: b["position_ids"] + 2), "begin at 2"),
        (edited(FLATTEN, seq_idx=zeros), "seq_idx marks"),
        (edited(FLATTEN, cu_seq_lens_q=lambda b: torch.tensor([0, 4])), "cu_seq_lens_q marks"),
        (edited(packed(), cu_seq_lens_k=lambda b: b["cu_seq_lens_k"][:3]), "cu_seq_lens_k marks"),
        (edited(packed(), cu_seq_lens_k=lambda b: b["cu_seq_lens_k"].flip(0)), "lens_k marks"),
        (DataCollatorWithFlattening(return_position_ids=False, return_seq_idx=True), "seq_idx"),
    ],
)
def test_a_batch_that_cannot_be_reproduced_is_refused_by_name(llama, collator, message):
    with pytest.raises(TrainerRankRuntimeSupportError, match=message):
        make(BudgetedTrainer, llama, collator).train()


def with_adalora():
    config = AdaLoraConfig(target_modules=["q_proj"], total_step=10, task_type="CAUSAL_LM")
    return get_peft_model(build("llama"), config)


class WithARouterZLoss(MixtralForCausalLM):
    def forward(self, input_ids=None, attention_mask=None, labels=None, **kwargs):
        output = super().forward(input_ids, attention_mask, labels=labels, **kwargs)
        if labels is not None:
            z_loss = torch.cat(output.router_logits).logsumexp(-1).square().mean()
            output.aux_loss = output.aux_loss + z_loss
            output.loss = output.loss + self.router_aux_loss_coef * z_loss
        return output


def with_another_router_loss():
    return WithARouterZLoss(build("mixtral", output_router_logits=True).config)


def with_a_z_loss():
    model = build("llama")
    loss = model.loss_function
    model.loss_function = lambda logits, *a, **k: (
        loss(logits, *a, **k) + 1e-5 * logits.logsumexp(-1).square().mean()
    )
    return model


@pytest.mark.parametrize(
    ("model", "collator", "message"),
    [
        (lambda: build("gpt2"), BATCHES["left"], "left padding changes what GPT2"),
        (lambda: build("gpt2"), BATCHES["unused token types"], "computes with .* token_type_ids"),
        (lambda: build("lfm2"), FLATTEN, "a flattened batch changes what Lfm2"),
        (lambda: build("llama4_text", floor_scale=8192), BATCHES["left"], "left padding changes"),
        (lambda: build("phi3_longrope"), padding(), "Past 32 positions, the RoPE"),
        (with_another_router_loss, padding(), "auxiliary loss.*balanced"),
        (with_a_z_loss, padding(), "not the plain cross-entropy.* would be lost"),
        (with_adalora, padding(), "orthogonality penalty, which is not supported"),
    ],
)
def test_a_model_that_would_differ_is_refused_by_name(model, collator, message):
    with pytest.raises(TrainerRankRuntimeSupportError, match=message):
        make(BudgetedTrainer, model(), collator).train()


def test_left_padding_that_first_comes_in_a_later_step_is_refused_there():
    def collate(rows):
        return padding("left" if trainer.state.global_step else "right")(rows)

    arguments = {"gradient_accumulation_steps": 1}
    trainer = make(BudgetedTrainer, build("gpt2"), collate, arguments=arguments)
    with pytest.raises(TrainerRankRuntimeSupportError, match="left padding changes what GPT2"):
        trainer.train()
    assert trainer.state.global_step > 0


# With this function, newer releases of transformers begin the chunks again at each sequence.
RESTART_CHUNKS = "remap_positions_for_packed_sequence"
CHUNKS_CAN_RESTART = hasattr(masking_utils, RESTART_CHUNKS)


def with_chunks_longer_than_the_sample():
    return build("llama4_no_temp", attention_chunk_size=20)


def test_chunks_that_begin_after_the_padding_match():
    model = with_chunks_longer_than_the_sample()
    assert_matches_stock(model, BATCHES["left, with positions"], budget_fraction=None)


@pytest.mark.parametrize("restart", [False, True] if CHUNKS_CAN_RESTART else [False])
def test_flattened_chunks_match_if_they_restart_and_are_refused_if_not(restart, monkeypatch):
    model = with_chunks_longer_than_the_sample()
    if restart:
        assert_matches_stock(model, FLATTEN, budget_fraction=None)
    else:
        monkeypatch.setattr(masking_utils, RESTART_CHUNKS, lambda rule, _: rule, raising=False)
        with pytest.raises(TrainerRankRuntimeSupportError, match="a flattened batch changes"):
            make(BudgetedTrainer, model, FLATTEN).train()


class Weighted(Trainer):
    def compute_loss(self, *args, **kwargs):
        return 2 * super().compute_loss(*args, **kwargs)


class Stepped(Trainer):
    def training_step(self, *args, **kwargs):
        return 2 * super().training_step(*args, **kwargs)


@pytest.mark.parametrize(
    ("base", "options", "message"),
    [
        (Weighted, {}, "the compute_loss of Weighted"),
        (Stepped, {}, "the training_step of Stepped"),
        (Trainer, {"compute_loss_func": lambda *_, **__: 0}, "compute_loss_func"),
        (Trainer, {"arguments": {"optim": "lomo"}}, "LOMO"),
    ],
)
def test_a_step_that_cannot_be_reproduced_is_refused_at_once(llama, base, options, message):
    with pytest.raises(TrainerRankRuntimeSupportError, match=message):
        make(type("Mine", (TrainerRankMixin, base), {}), llama, **options)


def test_the_checks_of_the_stock_loss_keep_the_mode_and_give_no_tensor_a_gradient():
    def steering_gradient(kind):
        trainer, modes = make(kind, build("llama"), padding("left")), set()
        steering = torch.full((32,), 0.1, requires_grad=True)

        def steer(module, _, output):
            modes.add((module.training, torch.is_grad_enabled()))
            return output + steering

        trainer.model.model.layers[0].mlp.register_forward_hook(steer)
        trainer.train()
        assert modes == {(True, True)}
        return steering.grad

    torch.testing.assert_close(steering_gradient(BudgetedTrainer), steering_gradient(Trainer))


def test_prompt_tuning_is_refused_at_once():
    tuning = PromptTuningConfig(num_virtual_tokens=3, task_type="CAUSAL_LM")
    with pytest.raises(TrainerRankRuntimeSupportError, match="prompt learning"):
        make(BudgetedTrainer, get_peft_model(build("llama"), tuning))


def test_mistakes_in_setting_it_up_are_named(llama):
    with pytest.raises(TypeError, match="Put TrainerRankMixin first"):
        type("Backwards", (Trainer, TrainerRankMixin), {})
    with pytest.raises(ValueError, match="memory_budget must be"):
        make(BudgetedTrainer, llama, memory_budget="lots")
    with pytest.raises(TypeError, match=r"rank_options may have .* found 'data'"):
        make(BudgetedTrainer, llama, rank_options={"data": "replicated"})
    with pytest.raises(TypeError, match=r"rank_options must be a dict .* found str"):
        make(BudgetedTrainer, llama, rank_options="memory.json")
    with pytest.raises(TrainerRankMemoryError, match="shorten the longest examples"):
        make(BudgetedTrainer, llama, memory_budget="20kB").train()
    smoothed = {"label_smoothing_factor": 0.1}
    with pytest.raises(TrainerRankRuntimeSupportError, match="does not read shift_labels"):
        make(BudgetedTrainer, llama, BATCHES["shift_labels"], arguments=smoothed).train()
    with pytest.raises(ValueError, match="The batch has no labels"):
        make(BudgetedTrainer, llama, data=examples(labelled=False)).train()


def test_one_of_trls_trainers_is_pointed_to_its_own_subclass(llama):
    theirs = type("DPOTrainer", (Weighted,), {"__module__": "trl.trainer.dpo_trainer"})
    with pytest.raises(
        TrainerRankRuntimeSupportError, match=r"integrations\.trl import DPOTrainer"
    ):
        make(type("Mine", (TrainerRankMixin, theirs), {}), llama)
