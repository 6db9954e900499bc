import torch
from torch.utils.flop_counter import FlopCounterMode

from tests.architectures import build
from tests.reference import tokens, with_lora
from trainer_rank.model.causal_lm import CausalLM


def test_the_coefficients_are_the_multiply_adds_of_a_forward():
    model, rows = build("llama"), 50
    time = CausalLM(model).time
    with FlopCounterMode(display=False) as counter, torch.no_grad():
        model(tokens(rows, 0)[None])
    predicted = rows * (time.row + time.head_row) + rows**2 * time.pair
    assert abs(2 * predicted / counter.get_total_flops() - 1) < 0.01


def test_only_trained_weights_take_time_for_a_gradient():
    full = CausalLM(build("llama")).time
    lora = CausalLM(with_lora(build("llama"))).time
    assert full.trained_row == full.row
    assert lora.trained_row == lora.row - full.row > 0


def test_a_row_uses_only_the_experts_that_it_is_routed_to():
    def row(chosen):
        return CausalLM(build("qwen3_moe", num_experts_per_tok=chosen)).time.row

    assert row(3) - row(2) == row(2) - row(1) > 0


def test_a_pass_reads_every_expert_however_few_a_row_uses():
    def overhead(chosen):
        model = build("qwen3_moe", num_experts_per_tok=chosen).requires_grad_(False)
        return CausalLM(model).time.overhead

    assert overhead(1) == overhead(3)
