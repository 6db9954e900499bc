"""Every trainer and loss type gives the stock gradients and metrics, with and without replay."""

import pytest

from tests.trl.trainers import NAMES, OwnLoss, assert_matches_stock, assert_replays_as_stock

DPO_LOSSES = ["hinge", "ipo", "exo_pair", "nca_pair", "robust", "bco_pair", "sppo_hard", "aot"]
DPO_LOSSES += ["aot_unpaired", "apo_zero", "apo_down", "discopop", "sft", "sigmoid_norm", "udpo"]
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
    assert_replays_as_stock(name)


@pytest.mark.parametrize(("name", "loss_type"), OTHER_LOSSES)
def test_each_other_loss(name, loss_type):
    settings = {
        "DPO": {"max_steps": 1, "label_smoothing": 0.1, "loss_type": [loss_type]},
        # The second step is off policy, by enough for some ratios to be clipped.
        "GRPO": {"num_iterations": 2, "epsilon": 0.01, "loss_type": loss_type},
    }
    assert_matches_stock(name, settings.get(name, {"loss_type": loss_type}), peft=name != "GRPO")


@pytest.mark.parametrize("loss_type", ["nll", "dft"])
def test_sft_is_replayed_when_a_subclass_couples_its_rows(loss_type):
    assert_replays_as_stock("SFT", {"loss_type": loss_type}, extend=OwnLoss)
