"""Liger's real kernels in a model's layers, against the model without them."""

import tempfile
from pathlib import Path

import pytest

from tests.architectures import build
from tests.execution.test_chunks import Chunked
from tests.kernels.interpreter import run_interpreted
from tests.reference import (
    assert_matches,
    assert_same_gradients,
    coupled_loss,
    group,
    plain_results,
    take_gradients,
)
from trainer_rank import TrainerRank

pytestmark = pytest.mark.kernels


def a_tree_and_its_chunks():
    from liger_kernel.transformers import apply_liger_kernel_to_llama

    model, item = build("llama", num_hidden_layers=1), group(6, [3, 4], 1)
    expected, gradients = plain_results(model, [item])
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "profile.json")
        assert_matches(model, TrainerRank(model, profile=path), [item], expected, gradients)
        probes = path.read_text().count('"probed"')

        apply_liger_kernel_to_llama(model=model)  # as `use_liger_kernel=True` does
        assert model.model.norm.forward.__module__.startswith("liger_kernel")
        rank = TrainerRank(model, profile=path)
        [stats] = assert_matches(model, rank, [item], expected, gradients)
        assert stats.packed_tokens < stats.logical_tokens
        assert path.read_text().count('"probed"') == 2 * probes and not stats.cold_start

    coupled_loss(Chunked(model, item, 5, layers=1).run()).backward()
    assert_same_gradients(take_gradients(model), gradients)


def test_it_is_exact_in_a_tree_and_in_recomputed_chunks_and_has_probes_of_its_own():
    run_interpreted(a_tree_and_its_chunks)
