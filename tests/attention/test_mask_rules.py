"""Mask rules that look rows up in a table, as those of models that also take images do."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM
from transformers.masking_utils import create_causal_mask

from tests.architectures import ARCHITECTURES, build
from tests.reference import assert_matches_plain_model, group, request
from trainer_rank import ForwardInput, TrainerRank, TrainerRankRuntimeSupportError

pytestmark = pytest.mark.filterwarnings("ignore:.*no request in chunks.*up in a table")


def test_text_alone_is_exact_and_shares_prefixes():
    config = AutoConfig.for_model("gemma4_unified", text_config=ARCHITECTURES["gemma3_text"][1])
    model = AutoModelForCausalLM.from_config(config, attn_implementation="eager").eval()
    rank = TrainerRank(model)
    [stats] = assert_matches_plain_model(model, rank, [[*group(20, [3, 17, 9], 1), request(12, 2)]])
    assert stats.packed_tokens < stats.logical_tokens
    for length in (1, 30):  # the table then ends at the last position
        assert_matches_plain_model(model, rank, [request(length, 3)])


def test_tokens_that_look_ahead_are_refused_on_any_branch():
    model, image_token = build("llama"), 1

    def mask_images(module, _args, arguments):
        tokens = arguments["input_ids"]
        mask = create_causal_mask(
            module.config,
            module.embed_tokens(tokens),
            torch.ones_like(tokens),
            None,
            block_sequence_ids=torch.where(tokens == image_token, 0, -1),
        )
        masks.append(mask)

    masks = []
    model.model.register_forward_pre_hook(mask_images, with_kwargs=True)
    for layer in model.model.layers:
        layer.register_forward_pre_hook(
            lambda _, args, arguments: (args, arguments | {"attention_mask": masks[-1]}),
            with_kwargs=True,
        )
    rank = TrainerRank(model)
    assert_matches_plain_model(model, rank, [group(20, [3, 17], 1)])
    short = ForwardInput.from_completion([5, 6], [image_token, image_token, 7])
    with pytest.raises(TrainerRankRuntimeSupportError, match="not causal"):
        rank.forward([request(30, 0), short])
