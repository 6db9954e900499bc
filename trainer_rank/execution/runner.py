"""Runs children: the model's forward, kept or replayed, and then the head."""

import functools
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass

import torch
from torch import nn

from trainer_rank.execution.attention.fused import cpu_workspace_bytes
from trainer_rank.execution.attention.plain import TILE_KEYS, TILE_QUERIES, tile_bytes
from trainer_rank.execution.layout import Layout, lay_out, pack, pad
from trainer_rank.execution.model import Model, call_under
from trainer_rank.execution.replay import replayed
from trainer_rank.execution.self_check import Findings, sample_tokens
from trainer_rank.execution.settings import Setting, preserved
from trainer_rank.head.linear import LinearHead
from trainer_rank.head.module import ModuleHead
from trainer_rank.head.protocol import Head
from trainer_rank.head.readout import read_outputs
from trainer_rank.memory.envelope import SHORT_PROBES, Shape
from trainer_rank.memory.watch import Watch
from trainer_rank.outputs import ForwardOutput, floating_tensors
from trainer_rank.planning.plan import Child
from trainer_rank.planning.tree import PrefixTree
from trainer_rank.requests import Request

_MODULE_HEAD_CHUNK_LOGITS = {"cpu": 2**21, "cuda": 2**24}


@dataclass(frozen=True, eq=False)
class Runner:
    model: Model
    findings: Findings

    @property
    def packed(self) -> bool:
        return self.findings.why_not_packed is None

    def run(self, children: Sequence[Child], watch: Watch) -> dict[Request, ForwardOutput]:
        outputs: dict[Request, ForwardOutput] = {}
        for child in children:
            with watch.child(), gradient_mode(child.grad):
                outputs.update(zip(child.tree.requests, self._run_child(child), strict=True))
        nodes = {tensor.grad_fn for one in outputs.values() for tensor in floating_tensors(one)}
        for node in nodes:
            if node is not None:
                node.register_prehook(watch.backward_begins)
        return outputs

    def shape(self, tree: PrefixTree) -> Shape:
        on_cpu = self.model.device.type == "cpu"
        queries = tree.rows if tree.packed else tree.longest
        workspace_bytes = cpu_workspace_bytes(queries, tree.longest) if on_cpu else 0
        if not tree.packed:
            return Shape(tree.rows, tree.rows * tree.longest, workspace_bytes, len(tree.requests))
        pairs = min(tree.rows, TILE_QUERIES) * min(tree.longest, TILE_KEYS)
        window = self.model.window
        if window is not None and max(SHORT_PROBES) <= window < tree.longest:
            # The window cuts blocks into plain tiles, which the probes may be too short to see.
            workspace_bytes += tile_bytes(self.model.config.num_attention_heads, pairs)
        return Shape(tree.rows, pairs, workspace_bytes)

    def sample_layout(self, rows: int) -> Layout:
        """One made-up sequence, laid out as this model's children are."""
        tokens = sample_tokens(self.model, rows)
        return pack([tokens], [0]) if self.packed else pad([tokens])

    def hidden(self, layout: Layout, settings: Sequence[Setting]) -> torch.Tensor:
        ropes = self.model.dynamic_ropes
        with preserved([space for rope in ropes for space in (vars(rope), rope._buffers)]):
            if ropes:  # a short forward makes them forget the caller's last long one
                with torch.no_grad():
                    self.model.forward(self.sample_layout(1), settings)
            return self.model.forward(layout, settings)[0]

    def head(self, settings: Sequence[Setting]) -> Head:
        layer, transform = self.model.head, self.findings.transform
        if _is_plain_linear(layer):
            return LinearHead(layer.weight, layer.bias, transform)
        logits = _MODULE_HEAD_CHUNK_LOGITS[self.model.device.type]
        return ModuleHead(
            functools.partial(call_under, settings, layer),
            transform,
            self.model.vocabulary,
            gradient_bytes=sum(p.nbytes for p in layer.parameters() if p.requires_grad),
            chunk_rows=min(1024, max(1, logits // self.model.vocabulary)),
        )

    def _run_child(self, child: Child) -> list[ForwardOutput]:
        layout = lay_out(child.tree)
        settings = self.model.snapshot(child.adapter, packed=child.tree.packed)
        forward = functools.partial(self.hidden, layout, settings)
        # The head is never replayed: it saves so little that this would gain nothing.
        hidden = replayed(forward, self.model) if child.replayed else forward()
        wanted = [request.wanted for request in child.tree.requests]
        return read_outputs(self.head(settings), hidden, wanted, layout.rows)


@contextmanager
def gradient_mode(grad: bool) -> Iterator[None]:
    """Autocast's cache is off: a cast made for a child without gradients must not serve one with
    them, and a cached copy of each weight would outlive the child that paid for it."""
    cached = torch.is_autocast_cache_enabled()
    torch.set_autocast_cache_enabled(False)
    try:
        with torch.inference_mode(False) if grad else torch.no_grad(), torch.set_grad_enabled(grad):
            yield
    finally:
        torch.set_autocast_cache_enabled(cached)


def _is_plain_linear(layer: nn.Module) -> bool:
    hooks = (
        layer._forward_pre_hooks,
        layer._forward_hooks,
        layer._backward_pre_hooks,
        layer._backward_hooks,
    )
    return (
        type(layer).forward is nn.Linear.forward
        and "forward" not in vars(layer)
        and not any(hooks)
        and type(layer.weight) is nn.Parameter
    )
