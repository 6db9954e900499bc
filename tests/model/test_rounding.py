"""The self-check tells a leak from rounding, at any depth and in 16 bits."""

import functools

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from tests.architectures import build
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.self_check import self_check


def with_sums_that_depend_on_the_rows(model):
    """As cuBLAS may, it splits each sum into a number of parts that depends on the shape."""

    def forward(parts, x):
        weights = parts[x.shape[:-1].numel() % len(parts)]
        return sum(map(nn.functional.linear, x.chunk(len(weights), -1), weights))

    for layer in model.model.modules():
        if isinstance(layer, nn.Linear):
            splits = (layer.weight.detach().chunk(count, 1) for count in (1, 2, 4))
            parts = [[weight.contiguous() for weight in split] for split in splits]
            layer.forward = functools.partial(forward, parts)
    return model


def shifts_that_lose_a_feature(shifts):
    """Each shift of the vocabulary gives the self-check other tokens."""
    name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    model = AutoModelForCausalLM.from_pretrained(name, dtype=torch.bfloat16)
    embeddings = with_sums_that_depend_on_the_rows(model).get_input_embeddings().weight
    original, failed = embeddings.data, []
    for shift in shifts:
        embeddings.data = original.roll(shift, 0)
        if list(self_check(CausalLM(model)).downgrades()):
            failed.append(shift)
    return failed


@pytest.mark.pretrained
def test_rounding_costs_smollm2_no_feature():
    assert shifts_that_lose_a_feature(range(9, 96, 24)) == []


def deep_and_chaotic():
    model = build("llama", num_hidden_layers=48)
    with torch.no_grad():
        for layer in model.model.layers:
            layer.self_attn.q_proj.weight *= 3
    return with_sums_that_depend_on_the_rows(model.bfloat16())


def test_rounding_that_grows_with_depth_costs_no_feature():
    model, tokens = deep_and_chaotic(), torch.arange(10, 18)[None]
    with torch.no_grad():
        short, long = (model(tokens[:, :count]).logits[0, :7].float() for count in (7, 8))
    assert (short - long).norm() > 0.1 * long.norm()  # two right forwards
    assert list(self_check(CausalLM(model)).downgrades()) == []


@pytest.mark.parametrize("layer", [0, 47])
def test_a_leak_that_is_smaller_than_that_rounding_is_found(layer):
    def by_row(_module, _args, out):
        out = out.clone()
        out[:, 1::3] *= 1.2
        return out

    model = deep_and_chaotic()
    model.model.layers[layer].self_attn.o_proj.register_forward_hook(by_row)
    assert not self_check(CausalLM(model)).packed
