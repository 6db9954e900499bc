"""Tiny models under each engine, and the one-process result that they must give."""

import copy
import functools
import inspect
from contextlib import contextmanager
from unittest import mock

import peft  # noqa: F401  (these three are imported once, for all the ranks)
import pytest
import torch
import torch.distributed as dist
import transformers.models.llama.modeling_llama  # noqa: F401
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.nn.parallel import DistributedDataParallel
from torch.utils._pytree import tree_map_only

from tests.architectures import build
from tests.reference import (
    assert_same_gradients,
    assert_same_outputs,
    coupled_loss,
    flatten,
    group,
    head_of,
    plain_output,
    take_gradients,
    unchunkable,
    with_lora,
)
from trainer_rank import ForwardOutput

engines = pytest.mark.parametrize("engine", ["ddp", "fsdp"])


def device():
    on_gpu = dist.get_backend() == "nccl"
    return torch.device("cuda", dist.get_rank()) if on_gpu else torch.device("cpu")


@functools.cache
def mesh(*shape):
    names = ("replicate", "shard")[-len(shape) :]
    return init_device_mesh(device().type, shape, mesh_dim_names=names)


def under(engine, model, head="root", **options):
    """`head` says which of FSDP2's units has the head."""
    model = model.to(device())
    if engine == "ddp":
        return DistributedDataParallel(model, **options)
    size = dist.get_world_size()
    options["mesh"] = mesh(2, size // 2) if engine == "hybrid" else mesh(size)
    for module in list(model.modules()):
        if type(module).__name__.endswith("DecoderLayer"):
            fully_shard(module, **options)
    output, embeddings = head_of(model), model.get_input_embeddings()
    tied = [embeddings] if output.weight is embeddings.weight else []
    if head == "own":
        fully_shard([*tied, output] if tied else output, **options)
    elif head == "tail":  # as accelerate does it
        norm = next(m for name, m in model.named_modules() if name.endswith("model.norm"))
        fully_shard([norm, *tied, output], **options | {"reshard_after_forward": False})
        if not tied:
            fully_shard(embeddings, **options)
    return fully_shard(model, **options)


def pair(
    engine, name="llama", *, lora=None, checkpointing=None, config=None, chunks=True, **options
):
    """A model under the engine, and its twin in one process."""
    twin = build(name, **config or {})
    if lora is not None:
        twin = with_lora(twin, **lora)
    model = copy.deepcopy(twin) if chunks else unchunkable(copy.deepcopy(twin))
    if checkpointing is not None:
        model.gradient_checkpointing_enable({"use_reentrant": checkpointing == "reentrant"})
        model.train()
    return under(engine, model, **options), twin


def recompute_for(options):
    """The setting under which the `checkpointing` among `pair`'s options is in force."""
    return "model" if "checkpointing" in options else "auto"


def ragged(count, seed=1, **fields):
    return [
        group(6 + 5 * (i % 3), [3 + i % 4, 9, 2 + 3 * (i % 5)], seed + i, **fields)
        for i in range(count)
    ]


def own(values):
    return values[dist.get_rank()]


def inner(model):
    return model.module if isinstance(model, DistributedDataParallel) else model


def whole_gradients(model):
    found = take_gradients(inner(model)).items()
    return {name: (g.full_tensor() if isinstance(g, DTensor) else g).cpu() for name, g in found}


def on_host(outputs):
    """Flat. The reference runs on the CPU, wherever the ranks do."""
    moved = (
        tree_map_only(torch.Tensor, torch.Tensor.cpu, vars(output)) for output in flatten(outputs)
    )
    return [ForwardOutput(**fields) for fields in moved]


def loss_of(outputs):
    return sum(coupled_loss(on_host(item)) for item in outputs)


def assert_all_same_outputs(found, expected):
    for both in zip(on_host(found), flatten(expected), strict=True):
        assert_same_outputs(*both)


def one_process(twin, items):
    """Adds to the twin's gradients, and returns each item's outputs."""
    expected = [[plain_output(twin, asked) for asked in flatten(item)] for item in items]
    if torch.is_tensor(loss := loss_of(expected)) and loss.requires_grad:
        loss.backward()
    return expected


def assert_one_process_gradients(model, twin, tolerance=1e-4):
    assert_same_gradients(whole_gradients(model), take_gradients(twin), tolerance)


def train(rank, items, expected=None, **options):
    """The plain loop, which writes nothing for a rank without items. Returns indices and stats."""
    seen = []
    for batch in rank.forward_micro_batches(items, **options):
        loss_of(batch.outputs).backward()
        if expected is not None:
            assert_all_same_outputs(batch.outputs, batch.select(expected))
        seen.append((batch.indices, batch.stats))
    return seen


@contextmanager
def recorded_collectives():
    """The name and size of each, as it reaches the process group."""
    calls = []

    def allocations(name, original):
        def method(self, first, *args, **kwargs):
            calls.append((name, (first[0] if isinstance(first, list) else first).numel()))
            return original(self, first, *args, **kwargs)

        return method

    kinds = ("allreduce", "allgather", "all_gather", "reduce_scatter", "broadcast")
    methods = {
        name: allocations(name, method)
        for name, method in inspect.getmembers(dist.ProcessGroup, callable)
        if any(kind in name for kind in kinds)
    }
    with mock.patch.multiple(dist.ProcessGroup, **methods):
        yield calls


def is_last():
    return dist.get_rank() == dist.get_world_size() - 1


def assert_usable(model, twin, rank):
    model.zero_grad()
    twin.zero_grad()
    rank.memory_budget = None
    train(rank, ragged(1, dist.get_rank() + 1))
    for seed in range(dist.get_world_size()):
        one_process(twin, ragged(1, seed + 1))
    assert_one_process_gradients(model, twin)


@contextmanager
def in_second_layer(model, function):
    """On the last rank, `function(rows, output)` runs between two of FSDP2's all-gathers."""
    mlp = inner(model).model.layers[1].mlp

    def hook(_module, _args, output):
        return function(output.shape[1], output) if is_last() else None

    with mlp.register_forward_hook(hook):
        yield
