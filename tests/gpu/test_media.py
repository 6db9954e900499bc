"""Images and audio against the plain model, with the device's own kernels.

Heads have their real widths, and an image that attends both ways is longer than a kernel's blocks.
In bfloat16 those run on flash attention. In float32, and in Gemma 4's layers with heads of 512,
they run on the memory-efficient kernel. A fall to a slower path warns, and so fails the test.
"""

import copy
from dataclasses import replace

import pytest
import torch

from tests.gpu.devices import scale
from tests.gpu.test_models import DTYPES, assert_as_exact_as_plain, relative_errors
from tests.gpu.test_packing import logprobs_and_gradient
from tests.media import families
from tests.media.families import FAMILIES, PLACEHOLDER, group, text, three_axes
from tests.reference import plain_output, train
from trainer_rank import ForwardInput, PeakTracker, TrainerRank

pytestmark = pytest.mark.gpu

GEMMA = dict(head_dim=256, sliding_window=300)
SETTINGS = {
    "qwen3_vl": dict(text=dict(head_dim=128) | three_axes(24, 20, 20)),
    "smolvlm": dict(text=dict(head_dim=64)),
    "qwen2_audio": dict(text=dict(head_dim=128)),
    "gemma3": dict(
        text=GEMMA | dict(query_pre_attn_scalar=256),
        vision=dict(image_size=56),
        mm_tokens_per_image=196,
    ),
    "gemma4_two_way": dict(
        text=GEMMA | dict(global_head_dim=512), vision=dict(position_embedding_size=32)
    ),
}


def model_on(dtype, name, **settings):
    model = families.build(name, **SETTINGS[name] | settings)
    with torch.no_grad():  # the weights are scaled for narrow heads
        for weight in (p for p in model.parameters() if p.ndim == 2):
            weight.mul_(min(1, 32 / weight.shape[1]) ** 0.5)
        for key, weight in model.named_parameters():
            if name.startswith("gemma4") and key.endswith("q_norm.weight"):
                weight.div_(len(weight) ** 0.5)  # it has no other scale for its scores
    return model.to("cuda", dtype)


def prompt(name, seed, size):
    """Each of Gemma's `size` images has about 200 rows, and a token of text follows it."""
    if not name.startswith("gemma"):
        return families.prompt(name, seed, 12 * size)
    generator = torch.Generator().manual_seed(seed)
    if name == "gemma3":
        rows, media = 196, dict(pixel_values=torch.randn(size, 3, 56, 56, generator=generator))
    else:
        places = torch.cartesian_prod(torch.arange(32), torch.arange(24)).repeat(size, 1, 1)
        pixels = torch.rand(size, 32 * 24, 48, generator=generator)
        rows, media = 192, dict(pixel_values=pixels, image_position_ids=places)
    image = torch.cat([torch.full((rows,), PLACEHOLDER), text(1, 1)])
    ids = torch.cat([text(70, 0), image.repeat(size), text(9, 2)])[None]
    return media | {"input_ids": ids, FAMILIES[name].per_token: (ids == PLACEHOLDER).long()}


def forest(name):
    """A group, a request with other media for the same tokens, one with more, and text alone."""
    return [
        *group(prompt(name, 0, 1), (2, 140)),
        *group(prompt(name, 1, 1), [9]),
        *group(prompt(name, 2, 2), [30]),
        ForwardInput.from_completion(text(3, 0), text(60, 9)),
    ]


@pytest.mark.parametrize("name", SETTINGS)
@DTYPES
def test_a_family_matches(dtype, name):
    assert_as_exact_as_plain(model_on(dtype, name), name, forest(name))


def test_media_on_the_device_are_the_same_as_on_the_host():
    """So the two requests share their prompt, and have the same outputs."""
    model = model_on(torch.bfloat16, "qwen3_vl")
    [on_host] = group(prompt("qwen3_vl", 0, 1), [9])
    on_device = replace(on_host, media={name: x.cuda() for name, x in on_host.media.items()})
    rank = TrainerRank(model)
    [both] = train(rank, [[on_host, on_device]])
    assert both.packed_tokens == len(on_host.input_tokens)
    found, expected = (rank.forward([one])[0].target_logprobs for one in (on_device, on_host))
    torch.testing.assert_close(found, expected)


@DTYPES
def test_a_tower_that_does_not_fit_is_replayed_within_the_budget(dtype):
    """cuDNN has its default settings here. So its workspaces count, and its convolutions round to
    TF32 in both models."""
    tower = dict(intermediate_size=256 * scale("cuda"), depth=4)
    model = model_on(dtype, "qwen3_vl", vision=tower)
    images = (families.prompt("qwen3_vl", seed, 8 * scale("cuda")) for seed in range(4))
    item = [request for media in images for request in group(media)]
    plain, true = (
        logprobs_and_gradient(twin, [plain_output(twin, request) for request in item])
        for twin in (model, copy.deepcopy(model).float())
    )
    calls = []
    model.model.visual.patch_embed.register_forward_hook(lambda *_: calls.append(None))
    rank = TrainerRank(model)
    train(rank, [item])
    with PeakTracker("cuda") as whole:
        train(rank, [item])
    rank.memory_budget = int(0.45 * whole.peak_bytes)
    with PeakTracker("cuda") as tight:
        train(rank, [item])
    assert tight.peak_bytes <= rank.memory_budget

    model.zero_grad()
    outputs = rank.forward(item)
    calls.clear()
    ours = logprobs_and_gradient(model, outputs)
    assert len(calls) == 4  # backward has run the tower again for each image
    for values in zip(ours, plain, true, strict=True):
        error, plain_error = relative_errors(*values)
        assert error <= max(1.5 * plain_error, 1e-3 if scale("cuda") > 1 else 1e-4)
