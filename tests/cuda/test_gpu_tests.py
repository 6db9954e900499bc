"""Some of `tests/gpu` on the simulated runtime: the library's CUDA branches, with CPU kernels."""

import pytest

from tests.isolated import run_python

pytestmark = pytest.mark.cuda_build

CHOSEN = [
    "test_packing.py::test_every_architecture_matches[cuda-gemma2]",
    "test_packing.py::test_in_16_bits_a_tree_errs_little_more_than_the_plain_model"
    "[torch.bfloat16-cuda]",
    "test_packing.py::test_a_replay_draws_the_forwards_dropout[cuda]",
    "test_admission.py::test_experts_without_gradients_are_predicted_as_they_run_at_length[cuda]",
    "test_admission.py::test_a_floor_is_the_peak_through_backward[cuda]",
    "test_admission.py::test_a_group_trains_in_a_quarter_of_its_memory[cuda]",
    "test_media.py::test_a_family_matches[torch.bfloat16-gemma3]",
    "test_sampling.py::test_the_tokens_are_the_models_own[in several-cuda-qwen3]",
    "test_offload.py::test_a_store_keeps_values_whichever_stream_is_behind[model-False]",
    "test_offload.py::test_a_store_keeps_values_whichever_stream_is_behind[model-True]",
]


def test_the_loop_trains_on_cuda_tensors(simulated_runtime):
    pytest_ = ["-m", "pytest", "-q", "-p", "tests.cuda.host_operators"]
    result = run_python(
        [*pytest_, *(f"tests/gpu/{test}" for test in CHOSEN)], env=simulated_runtime
    )
    assert f"{len(CHOSEN)} passed" in result.stdout
