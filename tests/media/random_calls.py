"""The seeded random calls of `tests/random_calls.py`, for models and requests with media."""

import torch

from tests.architectures import VOCAB
from tests.media.families import FAMILIES, PLACEHOLDER, SHARING, build, prompt
from tests.random_calls import Scenario


def steer_the_first_rows(model):
    """The model then cannot be packed."""

    def steer(_module, _args, rows):
        return torch.cat([rows[:, :2] + 1, rows[:, 2:]], 1)

    model.get_decoder().layers[0].register_forward_hook(steer)


def draw_model(rng, name, seed):
    """In some, the tower takes most of the memory."""
    can_widen = "intermediate_size" in FAMILIES[name].config.get("vision_config", {})
    vision = dict(intermediate_size=2048) if can_widen and rng.random() < 0.5 else None
    model = build(name, vision=vision, text=dict(vocab_size=VOCAB)).eval()
    if seed % 6 == 5:
        steer_the_first_rows(model)
    return model


def draw_sequences(rng, name):
    """A few media, each in several requests that part before it or after it, and some text."""

    def words(fewest, most):
        return [rng.randrange(3, 190) for _ in range(rng.randint(fewest, most))]

    openings, question, sequences = [words(1, 30), words(0, 3)], words(0, 20), []
    sizes = [rng.choice([1, 1, 2, 3]) for _ in range(rng.choice([1, 2, 4]))]
    for _ in range(rng.choice([1, 4, 8])):
        opening, seed = rng.choice([openings[0], *openings]), rng.randrange(len(sizes))
        if sequences and rng.random() < 0.2:
            sequences.append((opening + words(1, 40), None))
            continue
        media = prompt(name, seed, sizes[seed])
        rows = int((media.pop("input_ids") == PLACEHOLDER).sum())
        del media["attention_mask"]
        images = [PLACEHOLDER] * rows
        if name.startswith(("gemma", "llava")):  # whose `size` is a number of images
            images = ([PLACEHOLDER] * (rows // sizes[seed]) + [5]) * sizes[seed]
        ids = opening + images + question
        if per_token := FAMILIES[name].per_token:
            media[per_token] = (torch.tensor([ids]) == PLACEHOLDER).long()
        sequences.append((ids + words(0, rng.choice([0, 30, 120])), media))
    return sequences


class MediaScenario(Scenario):
    architectures = SHARING
    draw_model, draw_sequences = staticmethod(draw_model), staticmethod(draw_sequences)
