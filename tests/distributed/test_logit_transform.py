"""What follows the head may be trained, or may change, under DDP and FSDP2 too."""

import pytest
import torch

from tests.architectures import build
from tests.distributed.engines import (
    assert_one_process_gradients,
    one_process,
    ragged,
    train,
    under,
)
from trainer_rank import TrainerRank


def with_trained_scale():
    def scale(model, _, output):
        output.logits = output.logits * model.log_scale.exp()

    model = build("gemma2", tie_word_embeddings=False)
    model.log_scale = torch.nn.Parameter(torch.tensor([0.3]))
    model.register_forward_hook(scale)
    return model


def trained_scale_and_changing_softcap(engine, head):
    plain, twin, items = with_trained_scale(), with_trained_scale(), ragged(3)
    model = under(engine, plain, head=head)
    rank = TrainerRank(model)
    for softcap in (30.0, 1.0):
        plain.config.final_logit_softcapping = twin.config.final_logit_softcapping = softcap
        train(rank, items, one_process(twin, items))
        assert_one_process_gradients(model, twin)


@pytest.mark.parametrize(("engine", "head"), [("ddp", "root"), ("fsdp", "root"), ("fsdp", "own")])
def test_a_trained_scale_after_a_softcap_that_changes(two, engine, head):
    two.run(trained_scale_and_changing_softcap, engine, head)
