"""NEFTune's noise has the stock scale and is drawn for each sequence, however a batch is cut."""

import json

import pytest
import torch
from transformers import DataCollatorWithFlattening, Trainer
from transformers.integrations.neftune import activate_neftune

from tests.architectures import build
from tests.integrations.trainers import (
    BudgetedTrainer,
    assert_matches_stock,
    assert_same_training,
    examples,
    make,
    padding,
    train,
)
from tests.reference import assert_same_gradients, request, take_gradients, with_lora
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.model.neftune import noise_at_width
from trainer_rank.utils.patching import patched

NOISY = {"neftune_noise_alpha": 15}


@pytest.fixture
def same_draws(monkeypatch):
    """Call it once the weights are drawn, and every token gets the same noise."""

    def same_for_every_token(noise, _low, high):
        return noise.copy_(high * torch.arange(noise.shape[-1]).sin())

    return lambda: monkeypatch.setattr(torch.Tensor, "uniform_", same_for_every_token)


@pytest.mark.parametrize(
    ("model", "collator", "arguments"),
    [
        (lambda: build("llama"), padding(pad_to_multiple_of=64), {}),
        (lambda: build("llama"), DataCollatorWithFlattening(), {}),
        (lambda: with_lora(build("llama")), padding("left"), {"gradient_checkpointing": True}),
    ],
    ids=["padded", "flattened", "lora, checkpointed"],
)
def test_the_same_draws_give_the_stock_gradient(same_draws, model, collator, arguments):
    model = model()
    same_draws()
    noisy = assert_matches_stock(model, collator, None, NOISY | arguments)
    quiet = train(make(Trainer, model, collator, None, arguments))
    assert noisy.logs[0]["loss"] != pytest.approx(quiet.logs[0]["loss"], rel=1e-3)


def test_chunks_get_the_noise_of_the_whole_batch(same_draws, tmp_path):
    setup, log = (padding(), examples([200, 30]), NOISY), tmp_path / "log.jsonl"
    model = build("llama")
    same_draws()
    assert_matches_stock(model, *setup, budget_fraction=0.25, rank_options={"log": log})
    assert any(json.loads(line)["chunk_count"] for line in log.read_text().splitlines())


def test_batches_of_one_sequence_get_the_stock_draws():
    setup = build("llama"), padding(), None, NOISY | {"per_device_train_batch_size": 1}
    assert_same_training(train(make(BudgetedTrainer, *setup)), train(make(Trainer, *setup)))


def test_a_common_prefix_gets_other_noise_in_each_sequence():
    trainer = make(BudgetedTrainer, build("llama"), None, examples([20]) * 6, NOISY)
    rows = []
    trainer.model.model.layers[0].register_forward_pre_hook(lambda _, x: rows.append(x[0][0]))
    trainer.train()
    assert len(rows[-1].unique(dim=0)) == 3 * 20


def test_a_replay_repeats_the_noise_of_its_own_batch():
    def gradients(**options):
        rank = TrainerRank(model, max_child_tokens=1, **options)
        torch.manual_seed(0)
        loss = 0
        for width in (70, 700):
            with patched(noise_at_width(model.get_input_embeddings(), width)):
                outputs = rank.forward([request(60, seed) for seed in range(6)])
            loss += sum(output.target_logprobs.sum() for output in outputs)
        forwards.clear()
        loss.backward()
        return take_gradients(model), len(forwards)

    model, forwards = build("llama").train(), []
    activate_neftune(model, 15)
    model.model.layers[0].register_forward_hook(lambda *_: forwards.append(None))
    (kept, none), (replayed, replays) = gradients(), gradients(memory_budget="1.2MiB")
    assert replays > none == 0
    assert_same_gradients(replayed, kept)


def test_other_noise_is_refused():
    embeddings = build("llama").get_input_embeddings()
    embeddings.neftune_noise_alpha = 5
    with pytest.raises(TrainerRankRuntimeSupportError, match="own NEFTune hook"):
        noise_at_width(embeddings, 10)
