"""Random use of a store, checked against a dictionary."""

import random

import torch

DTYPES = torch.float32, torch.bfloat16, torch.int64, torch.bool


def use_at_random(store, device, steps, largest, between_steps=lambda: None):
    """Tensors have up to `largest` values. Nothing is read from the device until the end, so that
    the host can run ahead of it."""
    rng, expected, waiting, wrong = random.Random(0), {}, [], []

    def new(shape, dtype):
        values = torch.arange(torch.Size(shape).numel(), device=device) + rng.randrange(100)
        return (values % 3 if dtype == torch.bool else values).to(dtype).view(shape)

    def get(key):
        found = store.get(key)
        for got, put in zip(found, expected[key], strict=True):
            assert (got.shape, got.dtype, got.device) == (put.shape, put.dtype, put.device)
            wrong.append((got != put).any())
        return found

    for _ in range(steps):
        between_steps()
        key = "layer", rng.randrange(6)
        action = rng.choice(["get", "change", "replace", "prefetch", "drop"])
        assert (key in store) == (key in expected)
        if key not in expected:
            shapes = (rng.randint(1, largest // 3), 3), rng.choice([(), (0, 2), (5,)])
            expected[key] = tuple(new(shape, rng.choice(DTYPES)) for shape in shapes)
            store.put(key, tuple(tensor.clone() for tensor in expected[key]))
        elif action == "prefetch":
            waiting.append(key)
            if len(waiting) > 2 and (oldest := waiting.pop(0)) in expected:
                get(oldest)
            store.prefetch(key)
        elif action == "get":
            get(key)
        elif action == "drop":
            store.drop(key)
            del expected[key]
        else:
            targets = get(key) if action == "change" else map(torch.empty_like, expected[key])
            expected[key] = tuple(new(tensor.shape, tensor.dtype) for tensor in expected[key])
            store.put(key, tuple(map(torch.Tensor.copy_, targets, expected[key])))
            del targets
    assert len(wrong) > steps // 3
    assert not torch.stack(wrong).any()
