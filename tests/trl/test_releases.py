"""What a later TRL might change refuses only what needs it, by name and before any gradient."""

import functools
import sys
import tomllib
from types import MethodType

import pytest
import trl
from trl.trainer import sft_trainer, utils

from tests.isolated import ROOT
from tests.trl.trainers import assert_matches_stock, assert_same_training, make, train
from trainer_rank import TrainerRankRuntimeSupportError
from trainer_rank.integrations import trl as ours

ONE_STEP = {"max_steps": 1}


def test_an_old_version_is_refused_by_name(monkeypatch):
    monkeypatch.setattr(trl, "__version__", "1.14.2")
    with pytest.raises(TrainerRankRuntimeSupportError, match=r"1\.15 or later; found 1\.14\.2"):
        from trainer_rank.integrations.trl import SFTTrainer  # noqa: F401


@pytest.mark.parametrize("version", ["1.99.0.dev0", "2.0.0"])
def test_a_later_version_is_not_refused_for_its_number(monkeypatch, version):
    monkeypatch.setattr(trl, "__version__", version)
    assert issubclass(ours.SFTTrainer, trl.SFTTrainer)


def test_the_extra_begins_at_the_oldest_supported_version():
    extras = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    [wanted] = (name for name in extras["optional-dependencies"]["trl"] if name.startswith("trl"))
    assert wanted.startswith("trl>={}.{}".format(*ours.OLDEST))


def test_the_status_names_the_version():
    assert ours.status() == f"{trl.__version__}; all seven trainers are available"


def test_the_status_says_if_there_is_no_trl(monkeypatch):
    monkeypatch.setitem(sys.modules, "trl", None)
    assert ours.status() == "not installed"


def test_a_method_that_has_gone_refuses_only_its_trainer(monkeypatch):
    monkeypatch.delattr(trl.RLOOTrainer, method := "_get_per_token_logps_and_entropies")
    with pytest.raises(TrainerRankRuntimeSupportError, match=f"no RLOOTrainer.{method}"):
        from trainer_rank.integrations.trl import RLOOTrainer  # noqa: F401
    assert issubclass(ours.GRPOTrainer, trl.GRPOTrainer)
    assert ours.status().endswith(f"RLOOTrainer is refused, as there is no RLOOTrainer.{method}")


def test_a_trainer_that_has_gone_leaves_the_others(monkeypatch):
    stock = {name: getattr(trl, name) for name in ("DPOTrainer", "__version__")}
    monkeypatch.setitem(sys.modules, "trl", later := type(sys)("trl"))
    vars(later).update(stock)
    monkeypatch.delitem(sys.modules, f"{ours.__name__}.offline", raising=False)
    monkeypatch.setattr(ours, "offline", None, raising=False)
    try:
        assert issubclass(ours.DPOTrainer, later.DPOTrainer)
    finally:
        del sys.modules[f"{ours.__name__}.offline"]
    with pytest.raises(TrainerRankRuntimeSupportError, match="has no KTOTrainer"):
        from trainer_rank.integrations.trl import KTOTrainer  # noqa: F401


def test_dpo_trains_if_its_private_loss_is_renamed(monkeypatch):
    expected, loss = train(trl.DPOTrainer, ONE_STEP), trl.DPOTrainer._compute_loss
    monkeypatch.delattr(trl.DPOTrainer, "_compute_loss")
    monkeypatch.setattr(trl.DPOTrainer, "compute_loss", lambda *a, **_: loss(*a, False))
    assert_same_training(train(ours.DPOTrainer, ONE_STEP), expected)


def test_sft_trains_if_the_class_of_the_fused_output_has_gone(monkeypatch):
    expected = train(trl.SFTTrainer, ONE_STEP)
    monkeypatch.delattr(utils, "FusedCausalLMOutput")
    assert_same_training(train(ours.SFTTrainer, ONE_STEP), expected)


def test_a_loss_of_sft_that_is_no_sum_is_not_taken_for_one(monkeypatch):
    stock = trl.SFTTrainer.compute_loss
    monkeypatch.setattr(trl.SFTTrainer, "compute_loss", lambda *a, **k: stock(*a, **k) ** 2)
    assert assert_matches_stock("SFT", ONE_STEP).total("items") == 1


def later_head(model, temperature=1.0, cast_lm_head_to_fp32=False, outputs=(), top_k=None):
    original_forward = model.forward

    def forward(self, *args, **kwargs):
        self.head_settings = temperature, cast_lm_head_to_fp32, outputs, top_k
        return original_forward(*args, **kwargs)

    model.forward = MethodType(forward, model)


def test_a_new_setting_of_the_head_is_refused_only_if_it_is_in_use(monkeypatch):
    expected = train(trl.SFTTrainer, ONE_STEP)
    monkeypatch.setattr(utils, "add_fused_lm_head", later_head)
    monkeypatch.setattr(sft_trainer, "add_fused_lm_head", later_head)
    assert_same_training(train(ours.SFTTrainer, ONE_STEP), expected)

    monkeypatch.setattr(sft_trainer, "add_fused_lm_head", functools.partial(later_head, top_k=5))
    trainer = make(ours.SFTTrainer)
    with pytest.raises(TrainerRankRuntimeSupportError, match="top_k=5"):
        trainer.train()
    assert all(parameter.grad is None for parameter in trainer.model.parameters())
