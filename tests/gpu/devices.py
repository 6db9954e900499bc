"""A test that takes a device runs on the CPU too, so that it is itself tried without a GPU."""

import pytest
import torch

from tests.architectures import build
from tests.reference import with_lora
from trainer_rank.utils.device import has_values

CUDA = pytest.param("cuda", marks=pytest.mark.gpu)
on_each_device = pytest.mark.parametrize("device", ["cpu", CUDA])

# Each of these is said once in a process, so no test can count on seeing it. They are shown, and
# every other fall to a slower path stays an error.
softcaps_take_tiles = pytest.mark.filterwarnings(
    "default:.*plain tiles. PyTorch's fused kernels have no softcap"
)
float32_dropout_may_take_tiles = pytest.mark.filterwarnings(
    "default:Attention in torch.float32 on cuda.* takes a slower path"
)


def on_cuda_and_once_on_the_cpu(name, values, on_cpu):
    """For a test whose cases other tests already cover on the CPU."""
    on_cuda = (pytest.param("cuda", value, marks=pytest.mark.gpu) for value in values)
    return pytest.mark.parametrize(("device", name), [("cpu", on_cpu), *on_cuda])


def _is_card(device):
    """False where the host computes the values. Size costs nothing where kernels are dropped."""
    if device != "cuda":
        return False
    return torch.cuda.get_device_name() != "simulated H100" or not has_values(torch.device(device))


def scale(device):
    """Sequences are this many times longer, so that a library's workspace is small beside them."""
    return 16 if _is_card(device) else 1


def wide_model(device, dtype=torch.float32, *, lora=False, **overrides):
    """On a GPU, it has the head width and the grouping that flash attention is built for."""
    sizes = dict(hidden_size=512, intermediate_size=2048, vocab_size=50_021, num_hidden_layers=4)
    sizes |= dict(num_attention_heads=8, num_key_value_heads=2, head_dim=64)
    model = build("llama", attention="sdpa", **sizes if _is_card(device) else {}, **overrides)
    with torch.no_grad():  # `build` scales the weights for a width of 32
        for weight in (p for p in model.parameters() if p.ndim == 2):
            weight.mul_(min(1, 32 / weight.shape[1]) ** 0.5)
    return (with_lora(model.to(dtype)) if lora else model.to(dtype)).to(device)
