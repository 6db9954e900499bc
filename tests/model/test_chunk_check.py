"""The check of chunks, which waits until a plan needs them."""

from unittest import mock

import pytest
import torch

from tests.architectures import build
from tests.children import AMPLE
from trainer_rank import TrainerRankRuntimeSupportError
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.profiling.self_checks import SelfChecks


def runner_of(model):
    return SelfChecks(pytest.fail).runner(CausalLM(model), AMPLE)


def test_a_model_that_has_diverged_since_its_self_check_gets_no_verdict():
    model = build("llama")
    runner, weight = runner_of(model), model.get_input_embeddings().weight.detach()
    before = weight.clone()
    weight.fill_(torch.nan)
    with pytest.raises(TrainerRankRuntimeSupportError, match="computes NaN"):
        _ = runner.carried_sizes
    weight.copy_(before)
    assert runner.carried_sizes


@pytest.mark.parametrize(
    "error", [torch.OutOfMemoryError(), RuntimeError("CUBLAS_STATUS_ALLOC_FAILED")]
)
def test_a_lack_of_memory_rules_out_chunks_only_while_it_lasts(error):
    runner = runner_of(build("llama"))
    with mock.patch("torch.nn.functional.linear", side_effect=error):
        assert runner.carried_sizes is None
    assert runner.carried_sizes
