from functools import partial

import pytest
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import (
    CheckpointImpl,
    checkpoint_wrapper,
)
from torch.utils.checkpoint import checkpoint

from tests.architectures import build
from tests.reference import (
    assert_matches_plain_model,
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    group,
    plain_output,
    request,
    take_gradients,
    train,
    with_lora,
)
from trainer_rank import TrainerRank, TrainerRankRuntimeSupportError, TrainerRankWarning


def two_adapters(**options):
    model = with_lora(with_lora(build("llama"), **options), "other", seed=1)
    for name, parameter in model.named_parameters():
        if "lora_" in name:
            parameter.requires_grad_(True)
    return model


def visible_state(model):
    layers = [(m.active_adapters, m.disable_adapters) for m in model.modules() if hasattr(m, "r")]
    flags = [parameter.requires_grad for parameter in model.parameters()]
    return layers, flags, model.config._attn_implementation, [set(vars(m)) for m in model.modules()]


def wrap_layers(model, reentrant):
    layers = model.get_base_model().model.layers
    kind = CheckpointImpl.REENTRANT if reentrant else CheckpointImpl.NO_REENTRANT
    for index, layer in enumerate(layers):
        layers[index] = checkpoint_wrapper(layer, kind)


@pytest.mark.parametrize("replay", [False, True], ids=["live", "replayed"])
@pytest.mark.parametrize(
    ("reentrant", "wrapped"),
    [(None, False), (False, False), (True, False), (False, True), (True, True)],
    ids=["plain", "checkpointed", "reentrant", "wrapped", "wrapped, reentrant"],
)
def test_each_adapter_in_one_item_gets_its_own_gradient(reentrant, wrapped, replay):
    model = two_adapters()
    item = [
        *(request(150, i, adapter=("default", "other")[i % 2]) for i in range(10)),
        request(30, 3, adapter=None, no_grad=True),
    ]
    coupled_loss([plain_output(model, sample) for sample in item]).backward()
    expected = take_gradients(model)
    if wrapped:
        wrap_layers(model, reentrant)
    elif reentrant is not None:
        model.train().gradient_checkpointing_enable({"use_reentrant": reentrant})
    if reentrant is not None:
        model.enable_input_require_grads()
    recompute = "auto" if reentrant is None or wrapped else "model"
    rank = TrainerRank(model, recompute=recompute)
    if replay:
        finest = train(TrainerRank(model, max_child_tokens=1, recompute=recompute), [item])[0]
        rank.memory_budget = 0.8 * finest.estimated_required_bytes
        model.zero_grad()
    before = visible_state(model)
    for batch in rank.forward_micro_batches([item]):
        assert visible_state(model) == before
        coupled_loss(batch.outputs).backward()
    assert (batch.stats.replayed_count > 0) == replay
    assert visible_state(model) == before
    found = take_gradients(model).items()
    assert_same_gradients(
        {n.replace("._checkpoint_wrapped_module", ""): g for n, g in found}, expected
    )


def test_checkpointing_that_would_run_under_the_wrong_adapter_is_refused():
    model = two_adapters()
    mlp = model.get_base_model().model.layers[1].mlp
    mlp.forward = partial(checkpoint, mlp.forward, use_reentrant=False)
    with pytest.raises(TrainerRankRuntimeSupportError, match="Linear runs again in backward"):
        TrainerRank(model).forward(request(9, 0, adapter="other"))


@pytest.mark.parametrize(
    "options",
    [{"target_modules": ["q_proj", "lm_head"]}, {"modules_to_save": ["lm_head"]}],
    ids=["lora", "saved copy"],
)
def test_an_adapter_on_the_head_enabled_and_disabled(options):
    model = with_lora(build("granite"), **options)
    trained = [p for name, p in model.named_parameters() if "lm_head" in name and p.requires_grad]
    with torch.no_grad():
        trained[0].mul_(1.5)
    fields = {"top_k": 3, "entropy": True, "logits": True}
    item = [
        *group(9, [5, 7], 1),
        request(12, 2, **fields),
        request(12, 2, adapter=None, no_grad=True),
    ]
    assert_matches_plain_model(model, TrainerRank(model), [item])


@pytest.mark.parametrize("name", ["llama", "qwen2"], ids=["untied", "tied"])
def test_trainable_tokens_enabled_and_disabled(name):
    """Until they are first switched, PEFT's layers for them have only their class's defaults."""

    def made():
        model = with_lora(build(name), trainable_token_indices=list(range(3, 200)))
        with torch.no_grad():
            for key, parameter in model.named_parameters():
                parameter.mul_(1.5 if "trainable_tokens_delta" in key else 1)
        return model

    model = made()
    item = [*group(9, [5, 7], 1), request(12, 2, adapter=None, no_grad=True)]
    assert_matches_plain_model(model, TrainerRank(model), [item], twin=made())


def test_a_head_that_misreports_its_size():
    model = with_lora(build("qwen2"), modules_to_save=["embed_tokens"], ensure_weight_tying=True)
    assert_matches_plain_model(model, TrainerRank(model), [group(9, [5, 7], 1)])


def test_the_call_takes_the_active_adapter_and_a_request_overrides_it():
    model = two_adapters()
    rank, sample = TrainerRank(model), request(12, 0, no_grad=True)
    expected = {
        name: plain_output(model, request(12, 0, adapter=name))
        for name in ("default", "other", None)
    }
    with model.disable_adapter():
        batches = rank.forward_micro_batches([sample])
        assert_same_outputs(rank.forward(sample, adapter="default"), expected["default"])
    assert_same_outputs(next(batches).outputs[0], expected[None])
    outputs = rank.forward(
        [sample, request(12, 0, adapter="default", no_grad=True)], adapter="other"
    )
    assert_same_outputs(outputs[0], expected["other"])
    assert_same_outputs(outputs[1], expected["default"])


def test_naming_the_active_adapter_adds_no_child():
    item = [request(9, 0), request(9, 1, adapter="default")]
    [stats] = train(TrainerRank(two_adapters()), [item])
    assert stats.subforward_count == 1


def test_a_frozen_adapter_with_gradients_warns_once():
    model = with_lora(with_lora(build("llama")), "other")
    model.set_adapter("default")
    rank = TrainerRank(model)
    with pytest.warns(TrainerRankWarning, match="adapter 'other' is frozen") as caught:
        outputs = [rank.forward(request(9, 0), adapter="other") for _ in range(2)]
    assert len(caught) == 1
    assert not outputs[0].target_logprobs.requires_grad


def test_adapters_that_cannot_be_right_are_refused():
    from peft import AdaptionPromptConfig, PromptTuningConfig, get_peft_model

    model = two_adapters()
    rank = TrainerRank(model)
    with pytest.raises(ValueError, match=r"inputs\[0\]: adapter 'typo' is unknown.*'other'"):
        rank.forward([request(9, 0, adapter="typo")])
    model.merge_adapter()
    with pytest.raises(TrainerRankRuntimeSupportError, match="merged"):
        rank.forward(request(9, 0), adapter=None)
    config = PromptTuningConfig(task_type="CAUSAL_LM", num_virtual_tokens=2)
    with pytest.raises(TrainerRankRuntimeSupportError, match="prompt learning"):
        TrainerRank(get_peft_model(build("llama"), config))
    config = AdaptionPromptConfig(task_type="CAUSAL_LM", adapter_len=3, adapter_layers=1)
    with pytest.raises(TrainerRankRuntimeSupportError, match="cannot be told from the base model"):
        TrainerRank(get_peft_model(build("llama"), config))
