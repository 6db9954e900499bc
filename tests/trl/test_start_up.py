"""What a trainer's first step runs besides its passes, and what it says of that."""

import logging
import re
from unittest import mock

from transformers import LlamaModel

from tests.trl.trainers import train
from trainer_rank.integrations import trl as ours

FORWARD = LlamaModel.forward
LINE = r"trainer_rank took \d+\.\d s to check the model"


def forwards_in(steps, kind, **settings):
    with mock.patch.object(LlamaModel, "forward", autospec=True, side_effect=FORWARD) as forward:
        train(kind, {"max_steps": steps, **settings}, peft=True)
    return forward.call_count


def test_the_reference_and_the_policy_share_one_check_and_right_padding_needs_none():
    """The check takes three forwards, the reference's probes two, and the policy's three."""
    one, two = (forwards_in(steps, ours.DPOTrainer) for steps in (1, 2))
    assert one - (two - one) == 3 + 2 + 3


def test_only_the_first_step_says_how_long_it_measured(capsys, caplog):
    train(ours.GRPOTrainer, {"max_completion_length": 3})
    assert len(re.findall(LINE, capsys.readouterr().err)) == 1

    with caplog.at_level(logging.INFO, "trainer_rank"):
        train(ours.DPOTrainer, peft=True)
    assert len(re.findall(LINE, caplog.text)) == 1
    assert not re.search(LINE, capsys.readouterr().err)
