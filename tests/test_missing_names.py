"""A private name that has gone refuses only the feature that needs it, and before any gradient."""

import functools
import re
from contextlib import contextmanager

import pytest
import torch

from tests.architectures import build
from tests.isolated import run_python
from tests.reference import group, train, with_lora
from trainer_rank import PeakTracker, TrainerRank, TrainerRankRuntimeSupportError
from trainer_rank.utils.private_names import NAMES_IN_TORCH, Feature, require

ITEMS = [group(9, [3, 5], 1)]


@contextmanager
def hidden(owner, dotted_name):
    *path, name = dotted_name.split(".")
    with pytest.MonkeyPatch.context() as patch:
        patch.delattr(functools.reduce(getattr, path, owner), name)
        yield


@contextmanager
def refused(model, feature, name):
    text = rf"^{re.escape(feature.value)} needs \S*{re.escape(name)}\b"
    with pytest.raises(TrainerRankRuntimeSupportError, match=text):
        yield
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("feature", NAMES_IN_TORCH, ids=lambda feature: feature.name)
def test_the_installed_torch_has_every_name(feature):
    require(feature)


@pytest.mark.slow
def test_the_package_imports_without_them():
    names = [name for names in NAMES_IN_TORCH.values() for name in names.split()]
    bindings = [name for name in names if name.startswith("_C.") and "_dynamo" not in name]
    hide = "".join(f"del torch.{name}\n" for name in [*bindings, "_C._functions", "utils._pytree"])
    run_python(["-c", f"import torch\n{hide}import trainer_rank, trainer_rank.cli.doctor"])


@pytest.mark.parametrize(
    "name", [name for name in NAMES_IN_TORCH[Feature.GRADIENTS].split() if name.startswith("_C.")]
)
def test_without_a_name_of_autograds_only_gradients_are_refused(name):
    model = build("llama")
    [expected] = TrainerRank(model).forward(ITEMS, no_grad=True)
    with hidden(torch, name):
        rank = TrainerRank(model)
        [found] = rank.forward(ITEMS, no_grad=True)
        for call in (rank.forward, functools.partial(train, rank)):
            with refused(model, Feature.GRADIENTS, name):
                call(ITEMS)
    assert torch.equal(found[0].target_logprobs, expected[0].target_logprobs)


def test_without_a_name_that_every_call_needs_the_tracker_still_works():
    model = build("llama")
    with hidden(torch, "_fused_sdp_choice"), PeakTracker("cpu") as tracker:
        with refused(model, Feature.CALLS, "_fused_sdp_choice"):
            TrainerRank(model)
        torch.empty(25)
    assert tracker.peak_bytes >= 100


@pytest.mark.slow
def test_without_a_name_of_the_compilers_only_a_compiled_model_is_refused():
    model = build("llama")
    compiled = torch.compile(model, backend="eager")
    with hidden(torch, "_dynamo.maybe_mark_dynamic"):
        with refused(model, Feature.COMPILED, "maybe_mark_dynamic"):
            train(TrainerRank(compiled), ITEMS)
        train(TrainerRank(model), ITEMS)
    assert all(parameter.grad is not None for parameter in model.parameters())


def test_without_a_name_of_pefts_a_model_with_adapters_is_refused(monkeypatch):
    model = with_lora(build("llama"))
    layer = model.base_model.model.model.layers[0].self_attn.q_proj
    owner = next(kind for kind in type(layer).__mro__ if "_disable_adapters" in vars(kind))
    monkeypatch.setattr(owner, "disable_adapters", False)  # the public name would still work
    del layer._disable_adapters
    with hidden(owner, "_disable_adapters"), refused(model, Feature.ADAPTERS, "_disable_adapters"):
        train(TrainerRank(model), ITEMS)
