"""Data sets with images, and the arguments with which TRL's trainers learn from them."""

import datasets
import torch
import transformers

from tests.media import families
from tests.media.processors import image, processor
from tests.trl.trainers import SAMPLING, scratch

COUNTS = (1, 2, 0, 1)  # of the images in each row, in turn


def saved(family, seed=0):
    folder = scratch() / f"with-images-{family}-{seed}"
    if not folder.exists():
        model, generator = families.build(family), torch.Generator().manual_seed(seed)
        for weight in model.parameters():
            weight.data += 0.01 * torch.randn(weight.shape, generator=generator)
        model.save_pretrained(folder)
    return str(folder)


def load(family, seed=0):
    return transformers.AutoModelForImageTextToText.from_pretrained(saved(family, seed))


def said(role, length, seed):
    return [{"role": role, "content": " ".join(map(str, families.text(length, seed).tolist()))}]


def dataset(name, counts=COUNTS, rows=8):
    def row(i):
        fields = {"images": [image(3 * i + i % 3 + k) for k in range(counts[i % len(counts)])]}
        fields["prompt"] = said("user", 4 + 7 * i % 11, i)
        good, bad = said("assistant", 15 + 5 * i % 19, 100 + i), said("assistant", 9 + i, 200 + i)
        if name in SAMPLING:
            return fields
        if name == "DPO":
            return fields | {"chosen": good, "rejected": bad}
        return fields | {"completion": good} | ({"label": i % 3 == 0} if name == "KTO" else {})

    return datasets.Dataset.from_list([row(i) for i in range(rows)])


def arguments(name, family, peft=False, **options):
    """For `make`, `train` and `assert_matches_stock`."""
    given = dict(model=saved(family), processing_class=processor(family), peft=peft)
    if name in ("DPO", "KTO") and not peft:
        given["ref_model"] = load(family, seed=1)
    if name == "Distillation":
        given["teacher_model"] = load(family, seed=1)
    return given | {"train_dataset": dataset(name)} | options
