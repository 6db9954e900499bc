"""Media as people pass them, and the errors for those that cannot be right."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
from PIL import Image
from transformers import BatchFeature

from tests import architectures
from tests.media.families import PLACEHOLDER, build, group, prompt, text
from tests.reference import assert_same_outputs, plain_output, train
from trainer_rank import ForwardInput, TrainerRank
from trainer_rank.integrations import from_padded


@cache
def model_and_rank(name):
    model = build(name)
    return model, TrainerRank(model, max_child_tokens=1)  # a micro-batch for each item


def with_placeholders(media, more):
    ids = media["input_ids"][0]
    count = int((ids == PLACEHOLDER).sum()) + more
    ids = torch.cat([text(3, 0), torch.full((count,), PLACEHOLDER), text(4, 1)])[None]
    marks = {name: (ids == PLACEHOLDER).long() for name in media if "token_type" in name}
    return media | marks | dict(input_ids=ids)


def renamed(media, old, new):
    return {new if name == old else name: value for name, value in media.items()}


def as_a_batch(media):
    return {name: torch.cat([value, value]) for name, value in media.items()}


def without_tokens(media):
    return {name: value for name, value in media.items() if value.shape[-1] > 50 or "grid" in name}


def padded_on_the_left(media):
    return media | dict(token_type_ids=torch.nn.functional.pad(media["token_type_ids"], (2, 0)))


def assert_refused(name, request, kind, message):
    """It is the last item of a call that would have several micro-batches."""
    model, rank = model_and_rank(name)
    items = [*group(prompt(name, 0)), *group(prompt(name, 1)), [request]]
    with pytest.raises(kind, match=rf"^inputs\[4\]\[0\]: .*{message}"):
        train(rank, items)
    assert all(parameter.grad is None for parameter in model.parameters())


@pytest.mark.parametrize("more", [-4, -1, 1, 4])
@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm"])
def test_too_many_or_too_few_placeholders_are_refused(name, more):
    [request, _] = group(with_placeholders(prompt(name, 0, 2), more))
    assert_refused(name, request, ValueError, "placeholders")


IMAGE = Image.new("RGB", (16, 16))
BAD = {
    "a batch": ("qwen3_vl", as_a_batch, ValueError, "a batch of 2"),
    "only a batch's images": (
        "qwen3_vl",
        lambda media: media | without_tokens(as_a_batch(media)),
        ValueError,
        "one call of its processor for this one request",
    ),
    "misspelt pixels": (
        "gemma3",
        lambda media: renamed(media, "pixel_values", "pixel_value"),
        ValueError,
        "does not take media\\['pixel_value'\\]. Did you mean 'pixel_values'",
    ),
    "a misspelt entry that is optional": (
        "smolvlm",
        lambda media: renamed(media, "pixel_attention_mask", "pixel_mask"),
        ValueError,
        "does not take media\\['pixel_mask'\\]",
    ),
    "no grid": ("qwen3_vl", lambda media: media | dict(image_grid_thw=None), ValueError, "cannot"),
    "padded marks": ("gemma3", padded_on_the_left, ValueError, "from position 5, but .* at 3"),
    "positions": (
        "qwen3_vl",
        lambda media: media | dict(position_ids=torch.arange(13)[None]),
        ValueError,
        "position_ids, which the model computes",
    ),
    "an image": ("gemma3", lambda _: IMAGE, TypeError, "output of the model's processor"),
    "images": ("gemma3", lambda _: dict(images=[IMAGE]), TypeError, "found Image.*processor"),
    "a path": ("gemma3", lambda _: dict(image="cat.png"), TypeError, "found str.*processor"),
    "raw pixels": ("gemma3", lambda _: dict(pixel_values=np.array(IMAGE)), ValueError, "processor"),
    "trained pixels": (
        "gemma3",
        lambda media: media | dict(pixel_values=media["pixel_values"].requires_grad_()),
        ValueError,
        "requires a gradient",
    ),
}


@pytest.mark.parametrize("case", BAD)
def test_bad_media_are_refused_before_any_gradient(case):
    name, change, kind, message = BAD[case]
    [request, _] = group(prompt(name, 0))
    assert_refused(name, replace(request, media=change(request.media)), kind, message)


def test_marks_that_miss_the_second_image_are_refused():
    media, image = prompt("gemma3", 0, 2), [PLACEHOLDER] * 4
    media["token_type_ids"] = torch.tensor([[5, *image, 7, *image]]).eq(PLACEHOLDER).long()
    request = ForwardInput.from_completion([5, *image, 7, 7, *image], text(3, 1), media=media)
    assert_refused("gemma3", request, ValueError, "from position 6, but .* at 7")


def test_media_without_placeholders_are_refused():
    request = ForwardInput.from_completion(text(20, 0), text(3, 1), media=prompt("gemma3", 0))
    assert_refused("gemma3", request, ValueError, "none of the model's placeholder ids")


def test_a_text_model_refuses_media_but_takes_a_tokenizers_output():
    rank, media = TrainerRank(architectures.build("llama")), prompt("gemma3", 0)
    with pytest.raises(ValueError, match=r"^inputs\[0\]: .*LlamaForCausalLM is a text model"):
        rank.forward_micro_batches(group(media))
    of_text = dict(input_ids=media["input_ids"], token_type_ids=0 * media["token_type_ids"])
    rank.forward_micro_batches(group(of_text))


def unstacked(value, leaf):
    """As a processor leaves it without `return_tensors`: lists, down to an image."""
    if not value.is_floating_point() and value.ndim == 2:
        return value.tolist()
    return [unstacked(part, leaf) for part in value] if value.ndim > 3 else leaf(value)


FORMS = {
    "NumPy": lambda value: value.numpy(),
    "lists": lambda value: value.tolist(),
    "lists of arrays": lambda value: unstacked(value, torch.Tensor.numpy),
    "lists of tensors": lambda value: unstacked(value, torch.Tensor.clone),
    "strided": lambda value: value.mT.contiguous().mT,
}


@pytest.mark.parametrize("name", ["qwen3_vl", "gemma3", "smolvlm"])
def test_every_form_of_a_processors_output_is_the_same_media(name):
    (model, rank), media = model_and_rank(name), prompt(name, 0, 2)
    [request, _] = group(media, no_grad=True)
    forms = [{key: form(value) for key, value in media.items()} for form in FORMS.values()]
    requests = [replace(request, media=BatchFeature(form)) for form in forms]
    for output in rank.forward(requests):
        assert_same_outputs(output, plain_output(model, request))


def test_the_caller_may_change_its_tensors_once_the_call_is_made():
    (model, rank), media = model_and_rank("qwen3_vl"), prompt("qwen3_vl", 0)
    [request, _] = group(media, no_grad=True)
    expected, batches = plain_output(model, request), rank.forward_micro_batches([request])
    for value in media.values():
        value.zero_()
    [batch] = batches
    assert_same_outputs(batch.outputs[0], expected)


def test_from_padded_takes_the_media_of_each_row():
    model, rank = model_and_rank("gemma3")
    rows = [prompt("gemma3", 0), prompt("gemma3", 1, 2), dict(input_ids=text(5, 0)[None])]
    unpadded = [row["input_ids"][0] for row in rows]
    ids = torch.nn.utils.rnn.pad_sequence(unpadded, batch_first=True, padding_side="left")
    media = [*rows[:2], None]
    outputs = rank.forward(from_padded(ids, ids != 0, ids, media=media, no_grad=True))
    for output, tokens, own in zip(outputs, unpadded, media, strict=True):
        targets = torch.cat([tokens[1:], torch.tensor([-100])])
        alone = ForwardInput(input_tokens=tokens, target_tokens=targets, media=own)
        assert_same_outputs(output, plain_output(model, alone))
    with pytest.raises(ValueError, match="one entry for each of the 3 rows; found 2"):
        from_padded(ids, ids != 0, media=rows[:2])
