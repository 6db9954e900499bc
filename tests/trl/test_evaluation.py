"""Evaluation gives the stock metrics, within a budget that the stock trainer passes."""

import numpy as np
import pytest

from tests.trl.trainers import NAMES, ONLINE, assert_same_logs, both, dataset, make
from trainer_rank import PeakTracker

ROWS, BUDGET = 64, 2**20
BATCH_BYTES = 400_000  # TRL's own tensors of token ids and masks, and its per-token results

pytestmark = pytest.mark.filterwarnings("ignore:`return_outputs=True`:FutureWarning")


def assert_evaluates_as_stock(name, settings=None, preprocess=None, **options):
    def evaluate(kind, **budget):
        data = dataset(name, ROWS // 4 if name in ONLINE else ROWS)
        settings_ = {"per_device_eval_batch_size": ROWS, **(settings or {})}
        trainer = make(kind, settings_, eval_dataset=data, **options, **budget)
        trainer.preprocess_logits_for_metrics = preprocess
        if name in ONLINE:  # sampling is TRL's, and would set the peak
            completions = [[3 + row, 4 + row % 5, 2] for row in range(ROWS)]
            sampled = (completions, None, None) if name == "GRPO" else completions
            trainer._generate_single_turn = lambda *_, **__: sampled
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


@pytest.mark.parametrize("name", NAMES)
def test_each_trainers_own_metrics(name):
    assert_evaluates_as_stock(name)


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
