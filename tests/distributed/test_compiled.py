"""Compiled layers under DDP and FSDP2."""

import pytest
import torch
from torch._dynamo.testing import CompileCounter

from tests.distributed.engines import (
    assert_one_process_gradients,
    inner,
    one_process,
    pair,
    ragged,
    train,
)
from trainer_rank import TrainerRank


def compiled_and_checkpointed(engine):
    torch.compiler.reset()
    (model, twin), items, backend = pair(engine, checkpointing="on"), ragged(3), CompileCounter()
    for layer in inner(model).model.layers:
        layer.compile(backend=backend, fullgraph=True)
    train(TrainerRank(model, recompute="model"), items, one_process(twin, items))
    assert_one_process_gradients(model, twin)
    assert backend.frame_count == 1


@pytest.mark.parametrize("engine", ["ddp", "fsdp"])
def test_compiled_layers_give_one_process_gradients_from_one_graph(two, engine):
    two.run(compiled_and_checkpointed, engine)
