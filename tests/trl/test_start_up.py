"""What a trainer's first step runs besides its passes, and what it says of that."""

import logging
import re

from tests.trl.trainers import train
from trainer_rank.integrations import trl as ours

LINE = r"trainer_rank took \d+\.\d s to check the model"


def test_only_the_first_step_says_how_long_it_measured(capsys, caplog):
    train(ours.GRPOTrainer, {"max_completion_length": 3})
    assert len(re.findall(LINE, capsys.readouterr().err)) == 1

    with caplog.at_level(logging.INFO, "trainer_rank"):
        train(ours.DPOTrainer, peft=True)
    assert len(re.findall(LINE, caplog.text)) == 1
    assert not re.search(LINE, capsys.readouterr().err)
