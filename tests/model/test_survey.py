"""A sample of the survey of all architectures, and that it can tell each fault."""

import os
import re
import signal

import pytest
import torch

from scripts.survey.finding import Finding, Verdict
from scripts.survey.page import write_page
from scripts.survey.process import in_own_process
from scripts.survey.shrink import model_types, tiny_model
from scripts.survey.trial import trial
from tests.architectures import build
from tests.isolated import run_python
from tests.reference import in_children

# The survey forks before torch has started any thread. These tests do so later, and use no tensor.
may_fork = pytest.mark.filterwarnings("ignore:.*multi-threaded.*fork:DeprecationWarning")


@pytest.mark.slow
def test_a_sample_of_types_gets_its_verdicts_and_a_page(tmp_path):
    path = tmp_path / "page.md"
    types = ["gemma4", "bloom", "qwen2_5_omni"]
    printed = run_python(["-m", "scripts.survey", *types, "--page", str(path)]).stdout
    assert "shares: 1, padded: 1, refused: 1, not tried: 0, WRONG: 0, CRASH: 0" in printed
    _, shares, padded, refused = path.read_text().split("\n## ")
    assert "`gemma4`" in shares and "`bloom`" in padded and "`qwen2_5_omni`" in refused


WITH_MEDIA = {
    # Its encoders lie inside its language model.
    "phi4_multimodal": (Verdict.SHARES, "image and audio"),
    # Its later layers get features for an image's placeholders, and none for those of audio.
    "qwen3_omni_moe_thinker": (Verdict.SHARES, "image and audio"),
    "ovis2_5": (Verdict.SHARES, "image"),  # it replaces the markers around an image too
    "internvl": (Verdict.SHARES, "image"),  # it hands image_sizes on to its language model
    "llava_onevision1_5": (Verdict.SHARES, "image"),  # it hands the token types on to its tower
    "paligemma": (Verdict.OWN_FORWARD, "attends to later tokens"),
    "blip-2": (Verdict.REFUSED, "cannot run without pixel_values"),
}


@pytest.mark.slow
@pytest.mark.parametrize("model_type", sorted(WITH_MEDIA.keys() & model_types(media=True)))
def test_a_type_gets_its_verdict_with_media(model_type):
    verdict, reason = WITH_MEDIA[model_type]
    *_, finding = trial(lambda: tiny_model(model_type, media=True), media=True)
    assert finding.verdict is verdict and reason in finding.reason, finding


def test_a_wrong_gradient_of_a_tower_is_found():
    def scaled_if_alone(_module, _args, x):  # the plain model gets two images in one call
        return x + 0.01 * (x - x.detach()) if len(x) == 1 else x

    model = tiny_model("llava", media=True)
    model.model.vision_tower.embeddings.register_forward_hook(scaled_if_alone)
    *_, finding = trial(lambda: model, media=True)
    assert finding.verdict is Verdict.WRONG and "vision_tower" in finding.reason


def test_each_mode_keeps_the_other_part_of_the_page(tmp_path):
    path = tmp_path / "page.md"
    for name, media in ("old", False), ("older", True), ("new", False), ("newer", True):
        write_page(path, {name: Finding(Verdict.SHARES, "image")}, media=media)
        if name == "new":
            assert "`older`" in path.read_text()
    assert re.findall(r"^`(\w+)`$", path.read_text(), re.MULTILINE) == ["new", "newer"]


def only_in_a_tree(fault):
    """A model with `fault` in forwards of more rows than any one of the trial's sequences has."""
    model = build("llama", vocab_size=512)
    hook = in_children(lambda _m, _a, x: fault(x) if x.shape[1] > 130 else x)  # or it is found
    model.model.norm.register_forward_hook(hook)
    return model


@pytest.mark.parametrize(
    ("fault", "verdict"),
    [
        (lambda x: x * 1.001, Verdict.WRONG),
        (lambda x: x + 0.001 * (x - x.detach()), Verdict.WRONG),
        (lambda x: x @ torch.ones(3), Verdict.CRASH),
    ],
    ids=["outputs", "gradients", "error"],
)
def test_a_fault_is_found(fault, verdict):
    *_, finding = trial(lambda: only_in_a_tree(fault))
    assert finding.verdict is verdict and verdict.is_our_fault


@may_fork
@pytest.mark.parametrize(
    ("stage", "end", "cause"),
    [
        (Verdict.CRASH, lambda: os._exit(3), "exit code 3"),
        (Verdict.NOT_TRIED, lambda: signal.pause(), "over 1 seconds"),
        (Verdict.NOT_TRIED, lambda: bytearray(1 << 30), "exit code 1"),
    ],
    ids=["death", "time", "memory"],
)
def test_a_process_that_ends_early_is_blamed_on_its_stage(stage, end, cause):
    def steps():
        yield Finding(stage, "here")
        end()
        yield Finding(Verdict.SHARES)

    assert in_own_process(steps(), 1, 1 << 28) == Finding(stage, f"here ({cause})")
