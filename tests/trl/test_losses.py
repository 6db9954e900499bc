"""Every trainer and loss type gives the stock gradients and metrics, in training and evaluation."""

import numpy as np
import pytest

from tests.trl.trainers import (
    NAMES,
    ONLINE,
    OwnLoss,
    assert_replays_as_stock,
    assert_runs_once_as_stock,
    assert_same_logs,
    both,
    dataset,
    keep_turns,
    make,
)
from trainer_rank import PeakTracker

# DPO adds up a list of losses, so those whose gradients are of one scale share a run.
DPO_LOSSES = ["hinge+exo_pair+nca_pair+robust+bco_pair", "apo_zero+apo_down+discopop+udpo"]
DPO_LOSSES += ["aot+aot_unpaired", "ipo", "sppo_hard", "sft", "sigmoid_norm"]
GRPO_LOSSES = ["grpo", "bnpo", "dr_grpo", "cispo", "sapo", "luspo", "vespo"]
OTHER_LOSSES = [
    ("SFT", "dft"),
    ("KTO", "apo_zero_unpaired"),
    *(("DPO", loss) for loss in DPO_LOSSES),
    *(("GRPO", loss) for loss in GRPO_LOSSES),
]


@pytest.mark.parametrize("name", NAMES)
def test_each_trainers_default_loss(name):
    """SFT's is nll, DPO's sigmoid, KTO's kto and GRPO's dapo."""
    assert_runs_once_as_stock(name)


@pytest.mark.parametrize(("name", "loss_type"), OTHER_LOSSES)
def test_each_other_loss(name, loss_type):
    settings = {
        "DPO": {"max_steps": 1, "label_smoothing": 0.1, "loss_type": loss_type.split("+")},
        # The second step is off policy, by enough for some ratios to be clipped.
        "GRPO": {"num_iterations": 2, "epsilon": 0.01, "loss_type": loss_type},
    }
    check = assert_replays_as_stock if "aot" in loss_type else assert_runs_once_as_stock
    check(name, settings.get(name, {"loss_type": loss_type}), peft=name != "GRPO")


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_sft_is_replayed_when_a_subclass_couples_its_rows(loss_type):
    assert_replays_as_stock("SFT", {"loss_type": loss_type}, extend=OwnLoss)


ROWS, BUDGET = 64, 2**20
BATCH_BYTES = 400_000  # TRL's own tensors of token ids and masks, and its per-token results
allow_return_outputs = pytest.mark.filterwarnings("ignore:`return_outputs=True`:FutureWarning")


def assert_evaluates_as_stock(name, settings=None, preprocess=None, **options):
    runs = []

    def evaluate(kind, **budget):
        data = dataset(name, ROWS // 4 if name in ONLINE else ROWS)
        settings_ = {"per_device_eval_batch_size": ROWS, **(settings or {})}
        trainer = make(kind, settings_, eval_dataset=data, **options, **budget)
        trainer.preprocess_logits_for_metrics = preprocess
        if name in ONLINE:  # ours samples in waves, and then gets the stock completions
            runs.append(keep_turns(trainer, runs[0] if runs else ()))
        with PeakTracker("cpu") as tracker:
            return trainer.evaluate(), tracker.peak_bytes

    stock, budgeted = both(name)
    (expected, stock_peak), (found, peak) = (
        evaluate(stock),
        evaluate(budgeted, memory_budget=BUDGET),
    )
    assert_same_logs([found], [expected])
    assert peak < BUDGET + BATCH_BYTES < stock_peak / 2
    return found


@allow_return_outputs
@pytest.mark.parametrize("name", NAMES)
def test_evaluation_gives_each_trainers_metrics_within_a_budget_that_the_stock_one_passes(name):
    assert_evaluates_as_stock(name)


@allow_return_outputs
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("SFT", {}),
        ("SFT", {"padding_free": True, "max_length": None}),
        ("SFT", {"packing": True, "max_length": 1000}),
        ("DPO", {}),
        ("KTO", {}),
    ],
    ids=["SFT", "padding-free", "packed rows that do not fit", "DPO", "KTO"],
)
def test_compute_metrics_gets_the_stock_predictions(name, settings):
    def metrics(given):
        weights = np.arange(given.predictions.size).reshape(given.predictions.shape) % 7
        mixed = given.predictions * weights
        return {"mixed": float(mixed[given.label_ids > 0].mean()), "all": float(mixed.mean())}

    def highest_logit(logits, _labels):
        return logits.amax(-1)

    found = assert_evaluates_as_stock(name, settings, highest_logit, compute_metrics=metrics)
    assert found["eval_mixed"] > 1
