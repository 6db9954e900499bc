"""FlashAttention 3 on the simulated H100. PyTorch's code that calls it is real, and the library
itself is a stand-in that notes its calls and computes nothing."""

import sys
import types
import warnings

import pytest
import torch
from torch.nn import attention
from transformers import AttentionInterface, AttentionMaskInterface

from simulated_card.models import qwen3
from tests.isolated import exit_at_once, run_isolated
from tests.reference import group, train
from trainer_rank import TrainerRank, TrainerRankWarning

pytestmark = pytest.mark.cuda_build


def install_flash_3():
    """Gives the list of its calls over sequences of several lengths, which are tree attention's."""
    calls = []

    def forward(q, _k, _v, *arguments):
        *_, num_splits, _pack_heads, _spare_processors = arguments
        if q.ndim == 3:
            calls.append(("forward", num_splits))
        log_sum = q.new_empty(*q.shape[:-3], q.shape[-2], q.shape[-3], dtype=torch.float32)
        return torch.empty_like(q), log_sum, None, None

    def backward(grad, *_):
        calls.append(("backward", None))

    sys.modules["flash_attn_interface"] = types.ModuleType("flash_attn_interface")
    torch.ops.flash_attn_3.fwd, torch.ops.flash_attn_3.bwd = forward, backward
    return calls


def warm_rank(implementation, key_heads):
    """The self-check's plain forward gets sdpa under that name. `key_heads` makes it a kind of
    layer whose back end has not been chosen yet."""
    model = qwen3("0.6B", num_hidden_layers=1, vocab_size=1000, num_key_value_heads=key_heads)
    for interface in (AttentionInterface, AttentionMaskInterface):
        interface.register(implementation, interface()["sdpa"])
    model.config._attn_implementation_internal = implementation
    rank = TrainerRank(model)
    train(rank, [group(20, [5, 7], 1)])
    return rank


def every_choice():
    warnings.simplefilter("error", TrainerRankWarning)
    with pytest.warns(TrainerRankWarning, match="the flash kernel.*flash_attn_interface"):
        warm_rank("flash_attention_3", 16)
    with pytest.warns(TrainerRankWarning, match=r'activate_flash_attention_impl\("FA4"\)'):
        warm_rank("flash_attention_4", 16)
    calls = install_flash_3()

    def calls_of_a_step(rank):
        calls.clear()
        [stats] = train(rank, [group(300, [200, 250], 1)])
        assert stats.packed_tokens < stats.logical_tokens
        return calls

    # Torch 2.11 leaves the number of splits to the library, for which 0 stands.
    unsplit = [("forward", int(torch.__version__ >= "2.12")), ("backward", None)]
    assert calls_of_a_step(warm_rank("flash_attention_3", 8)) == unsplit
    assert attention.current_flash_attention_impl() is None  # no other thread would run it
    rank = warm_rank("flash_attention_2", 8)
    assert calls_of_a_step(rank) == []

    attention.activate_flash_attention_impl("FA3")
    calls_of_a_step(rank)  # which checks the kernel, and probes again
    assert calls_of_a_step(rank) == unsplit
    exit_at_once()


def test_the_models_choice_or_the_processs_is_followed_and_the_keys_are_not_split(simulated_h100):
    run_isolated(every_choice, env=simulated_h100)
