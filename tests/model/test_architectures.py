"""Every tiny architecture against the plain model, on trees and on padded rows."""

import copy
from contextlib import nullcontext

import pytest
import torch

from scripts.survey.shrink import tiny_model
from tests.architectures import ARCHITECTURES, build
from tests.reference import assert_matches_plain_model, group, plain_output, request, tokens, train
from trainer_rank import (
    ForwardInput,
    PeakTracker,
    TrainerRank,
    TrainerRankRuntimeSupportError,
    TrainerRankWarning,
)

PADDED = {"bloom", "llama4_text"}


def says_if_padded(name):
    return (
        pytest.warns(TrainerRankWarning, match="padded rows") if name in PADDED else nullcontext()
    )


def awkward_tree():
    """Three levels, a duplicate, a one-token branch, and one sequence a prefix of another."""
    root, middle = tokens(13, 1), tokens(11, 2)
    tails = [[], [middle], [middle, tokens(12, 3)], [middle, tokens(15, 4)], [tokens(1, 5)]]
    sequences = [torch.cat([root, *tail]) for tail in [*tails, tails[2]]]
    return [
        ForwardInput(input_tokens=ids, target_tokens=tokens(len(ids), i), entropy=i % 2 == 0)
        for i, ids in enumerate(sequences)
    ]


def with_fresh_rope(model, sample):
    """Dynamic RoPE remembers the longest sequence that it has seen, until it sees a short one."""
    with torch.no_grad():
        model(tokens(2, 0)[None].to(model.device))
    return plain_output(model, sample)


@pytest.mark.parametrize("checkpointing", [False, True], ids=["plain", "checkpointed"])
@pytest.mark.parametrize("name", ARCHITECTURES)
def test_outputs_and_gradients_match(name, checkpointing):
    model = build(name)
    if checkpointing:
        model.gradient_checkpointing_enable()
        for module in model.modules():  # layers checkpoint in train mode; dropout stays off
            module.training = name != "opt" and hasattr(module, "gradient_checkpointing")
    items = [awkward_tree(), request(25, 7, top_k=3, logits=True, hidden_states=True)]
    rank = TrainerRank(model, recompute="model" if checkpointing else "auto")
    plain = with_fresh_rope if name == "llama_dynamic_rope" else plain_output
    with says_if_padded(name):
        [stats] = assert_matches_plain_model(model, rank, [items], plain=plain)
    assert (stats.packed_tokens < stats.logical_tokens) == (name not in PADDED)


@pytest.mark.parametrize("name", ARCHITECTURES)
def test_the_first_prediction_is_within_5_percent_on_a_far_longer_call(name):
    model = build(name)
    rank = TrainerRank(model)
    with says_if_padded(name):
        rank.forward(request(4, 0))
    items = [group(300, [200] * 8, 1)]
    with PeakTracker("cpu") as tracker:
        [stats] = train(rank, items)
    assert stats.estimated_required_bytes / 1.1 == pytest.approx(tracker.peak_bytes, rel=0.05)


@pytest.mark.parametrize("name", ["mistral", "gemma2", "gpt_oss", "llama4_no_temp", "deepseek_v3"])
def test_sequences_longer_than_an_attention_tile(name):
    model = build(name)
    assert_matches_plain_model(model, TrainerRank(model), [group(530, [270, 3], 1)])


def test_a_window_far_longer_than_the_self_check():
    model = build("mistral", sliding_window=600, attention="sdpa")
    assert_matches_plain_model(model, TrainerRank(model), [group(550, [300, 20], 1)])


def test_a_row_dependent_scale_that_a_short_check_cannot_see_is_not_packed():
    model = build("llama4_text", floor_scale=40)
    with pytest.warns(TrainerRankWarning, match="depend on a token's row") as caught:
        assert_matches_plain_model(model, TrainerRank(model), [group(20, [18, 19], 1)] * 2)
    assert len(caught) == 1


def test_changing_a_branch_leaves_its_sibling_alone():
    rank = TrainerRank(build("mistral"))
    prompt, sibling = tokens(20, 0), ForwardInput.from_completion(tokens(20, 0), [200] * 9)
    first, second = (
        rank.forward([ForwardInput.from_completion(prompt, [token] * 9), sibling])[1]
        for token in (5, 6)
    )
    assert torch.equal(first.target_logprobs, second.target_logprobs)


def test_memory_grows_with_the_packed_rows_and_not_their_square():
    rank = TrainerRank(build("mistral"))
    rank.forward(request(4, 0))
    peaks = []
    for count in (10, 40):
        with PeakTracker("cpu") as tracker:
            train(rank, [[request(100 + i % 20, i) for i in range(count)]])
        peaks.append(tracker.peak_bytes)
    assert peaks[1] < 4.5 * peaks[0]


@pytest.mark.parametrize("autocast", [False, True], ids=["bfloat16", "autocast"])
def test_low_precision_is_as_close_to_float32_as_the_plain_model_is(autocast):
    exact = build("llama")
    model = copy.deepcopy(exact).to(torch.float32 if autocast else torch.bfloat16)
    requests = group(40, [30, 20, 25], 1)

    def error(outputs):
        pairs = zip(outputs, requests, strict=True)
        return sum(
            (o.target_logprobs - plain_output(exact, r).target_logprobs).norm() for o, r in pairs
        )

    with torch.autocast("cpu", torch.bfloat16, enabled=autocast):
        ours, theirs = (
            TrainerRank(model).forward(requests),
            [plain_output(model, r) for r in requests],
        )
    assert 0 < error(ours) <= 1.2 * error(theirs)


def test_models_that_cannot_be_right_are_refused():
    from transformers import BertConfig, BertLMHeadModel

    sizes = {"hidden_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    encoder = BertLMHeadModel(BertConfig(vocab_size=257, intermediate_size=8, **sizes))
    with pytest.raises(TrainerRankRuntimeSupportError, match="is not causal"):
        TrainerRank(encoder).forward(request(5, 0))

    model = build("llama")
    model.register_forward_hook(lambda _m, _a, out: out.__setitem__("logits", out.logits.relu()))
    with pytest.raises(TrainerRankRuntimeSupportError, match="more to its head's output"):
        TrainerRank(model).forward(request(5, 0))

    with pytest.raises(TrainerRankRuntimeSupportError, match="vocabulary head"):
        TrainerRank(build("llama").model)
    with pytest.raises(TrainerRankRuntimeSupportError, match="under DataParallel"):
        TrainerRank(torch.nn.DataParallel(build("llama")))
    with pytest.raises(TypeError, match="found Linear"):
        TrainerRank(torch.nn.Linear(2, 2))


def test_a_fixed_table_of_positions_is_a_limit():
    from transformers import GPTJConfig, GPTJForCausalLM

    sizes = dict(n_embd=32, n_layer=1, n_head=2, rotary_dim=8, bos_token_id=1, eos_token_id=2)
    model = GPTJForCausalLM(GPTJConfig(vocab_size=257, n_positions=40, **sizes))
    with pytest.raises(ValueError, match="41 tokens; expected at most 40"):
        TrainerRank(model).forward(request(41, 0))


def test_a_mask_that_no_layer_uses_does_not_stop_packing():
    from transformers import AutoModelForCausalLM, Qwen2MoeConfig

    experts = dict(num_experts=4, num_experts_per_tok=2, shared_expert_intermediate_size=16)
    config = Qwen2MoeConfig(**ARCHITECTURES["llama"][1], moe_intermediate_size=16, **experts)
    model = AutoModelForCausalLM.from_config(config).eval()
    [stats] = assert_matches_plain_model(model, TrainerRank(model), [group(9, [5, 7], 1)])
    assert stats.packed_tokens < stats.logical_tokens


def test_dynamic_rope_is_left_as_the_caller_had_it():
    model, ids = build("llama_dynamic_rope"), tokens(40, 0)[None]
    model(tokens(60, 0)[None])
    before = model(ids).logits
    TrainerRank(model).forward(request(100, 0))
    assert torch.equal(model(ids).logits, before)


def test_a_routers_auxiliary_loss_is_said_to_be_left_out():
    model = build("mixtral", output_router_logits=True)
    with pytest.warns(TrainerRankWarning, match="auxiliary loss") as caught:
        assert_matches_plain_model(model, TrainerRank(model), [group(9, [5, 7], 1)])
    assert len(caught) == 1


@pytest.mark.parametrize(
    "model_type",
    [
        "blenderbot",  # it looks its rows up in its table of positions, which has fewer
        "paligemma",  # it hands its finished mask to a language model, which makes it again
    ],
)
def test_a_model_that_takes_positions_or_masks_its_own_way_shares(model_type):
    model = tiny_model(model_type)
    [stats] = assert_matches_plain_model(model, TrainerRank(model), [group(60, [40, 35, 1], 1)])
    assert stats.packed_tokens < stats.logical_tokens / 1.5
