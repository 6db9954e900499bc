"""Runs children: the model's forward, kept or replayed, and then the head."""

import functools
from collections.abc import Callable, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import torch
from torch import nn

from trainer_rank.attention.choice import temporary_bytes
from trainer_rank.attention.layout import AttentionCall, Layout, lay_out
from trainer_rank.carry.carry import ChunkCarry, StateSize
from trainer_rank.carry.offload import Offload
from trainer_rank.carry.stores import DeviceStore, Store
from trainer_rank.cost.child_memory import OutputCost
from trainer_rank.cost.media_memory import MediaSize
from trainer_rank.cost.scaling import AttentionCallFields, ProbeInfo, Shape
from trainer_rank.execution.accumulation import accumulate_early, nodes_of
from trainer_rank.execution.chunks import Chunks, join_pieces
from trainer_rank.execution.encoding import Encodings
from trainer_rank.execution.replay import Replays
from trainer_rank.head.matmul import matmul_workspace_bytes
from trainer_rank.head.module import is_plain_linear, linear_head, module_head, tile_rows
from trainer_rank.head.protocol import Head, Transform
from trainer_rank.head.readout import gather, read_outputs
from trainer_rank.memory.tracker import MemoryMonitor
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.trials import sample_tokens, side_by_side, without_saving
from trainer_rank.model.checks.users_code import has_backward_hooks
from trainer_rank.model.media.packing import media_patches, runs_of
from trainer_rank.model.routers import RouterRecorder
from trainer_rank.model.tallies import Tallies
from trainer_rank.outputs import ForwardOutput
from trainer_rank.planning.plan import Child, EncoderPlan, requests_of
from trainer_rank.planning.tree import PackingOptions
from trainer_rank.requests import Ints, OutputSpec, Request
from trainer_rank.utils.patching import Patch, call_patched, patched, preserved
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import buffer_table

_TINY_FORWARD = Shape(1, 2)  # a single token would take some models' path for decoding


@dataclass(frozen=True, eq=False)
class Runner:
    """Runs the children of a plan on one model, and returns each request's outputs.

    A child is laid out as one packed sequence or a padded batch, as the self-check allowed. The
    model's forward gives the hidden states, and the head projects only the rows that need it.
    The probes use the same `forward` and `head`, so that they measure what a child really does.
    """

    model: CausalLM
    traits: ModelTraits
    limit_bytes: int = 0  # the micro-batch's. On a GPU, a module head's tile takes a share of it
    # Gives `carried_sizes` for a model whose chunks the self-check has left until they are needed.
    try_chunks: Callable[[], tuple[StateSize, ...] | None] = lambda: None
    offload: Offload = field(default_factory=Offload)
    media_sizes: Mapping[bytes, MediaSize] = field(default_factory=dict)  # by their signature
    divisible_towers: Set[nn.Module] = frozenset()  # which may be given one image at a time
    joins_encoders: bool = False  # under FSDP2, some rank has media in this call

    @property
    def packed(self) -> bool:
        return self.traits.packed

    @functools.cached_property
    def tallies(self) -> Tallies:
        return Tallies(self.model.modules, self.traits.tallies)

    def packing(self, wanted: PackingOptions) -> PackingOptions:
        """The user's options, less whatever would not be right for this model."""
        return self.traits.restrict(replace(wanted, rope_length_limit=self.model.rope_length_limit))

    @property
    def plain_head(self) -> bool:
        """Whether the fused head can work from the head's weight, without calling the module."""
        with patched(self.model.sharding.head_outline):
            return is_plain_linear(self.model.head) and not self.traits.transforms.needs_recording

    @property
    def carried_sizes(self) -> tuple[StateSize, ...] | None:
        """What each layer hands on from chunk to chunk, or None if the model cannot be chunked.
        Finding out may run the model, so only a plan that needs chunks should ask."""
        model, traits = self.model, self.traits
        if model.compiled or model.may_checkpoint_reentrantly or not traits.can_chunk:
            return None
        return self.try_chunks() if traits.carried_sizes is None else traits.carried_sizes

    def leaner(self) -> "Runner | None":
        """A slower runner that may fit what this one does not, if there is one. The carried state
        would break a compiled layer's graph, so a model that needs chunks runs uncompiled. After
        that comes a head that needs less memory, and more launches."""
        if self.model.compiled:
            uncompiled = replace(self, model=self.model.uncompiled())
            if uncompiled.carried_sizes is not None:
                return uncompiled
        rows = functools.partial(tile_rows, self.model.vocabulary, self.model.device)
        if self.plain_head or rows(self.limit_bytes) == rows(0):
            return None
        return replace(self, limit_bytes=0)

    def run(
        self, children: Sequence[Child], monitor: MemoryMonitor
    ) -> dict[Request, ForwardOutput]:
        """Runs a plan's children in order, and prepares their outputs for the caller's backward."""
        outputs: dict[Request, ForwardOutput] = {}
        may_replay = any(
            child.replayed or child.replay_parts or child.encoder for child in children
        )
        replays = Replays(self.model) if may_replay else None
        chunks = Chunks(children, self.new_store)
        restore_tallies = self.tallies.saved()
        try:
            encodings = self.encode(children, replays)
            for child in children:
                with monitor.child(), gradient_mode(child.grad), chunks.carry(child) as carry:
                    found = self.run_child(child, replays, carry, encodings)[1]
                outputs.update(zip(child.tree.requests, found, strict=True))
                del found
        except BaseException:
            restore_tallies()  # these items are planned again
            raise
        join_pieces(children, outputs)
        chunks.clean_up_after_backward(outputs)
        watch_for_backward(outputs.values(), monitor)
        if sum(child.grad for child in children) > 1 or encodings.trained_features():
            accumulate_early(nodes_of(outputs.values()), self.model.device)
        return outputs

    def encode(self, children: Sequence[Child], replays: Replays | None) -> Encodings:
        """Runs the encoders for all the media that these children have."""
        plan = children[0].encoder if children else EncoderPlan.KEPT
        return Encodings(self.model, requests_of(children), plan, self.divisible_towers, replays)

    def new_store(self, child: Child) -> Store:
        """Where the state waits that this chunk and the others of its tree carry."""
        return self.offload.store(self.model.device) if child.offloaded else DeviceStore()

    def attention_bytes(self, call: AttentionCallFields, child: Child) -> int:
        """The temporary memory of one attention call in this child."""
        attention = AttentionCall(*call)
        two_way_rows = _placeholder_rows(child) if self.traits.has_two_way_media else 0
        counted = temporary_bytes(attention, child.tree, child.chunk, child.offloaded, two_way_rows)
        has_matmuls = attention.kernel == "plain"
        return counted + (matmul_workspace_bytes(self.model.device) if has_matmuls else 0)

    def head_cost(self, info: ProbeInfo) -> OutputCost:
        dtype = getattr(torch, info.hidden_dtype)
        no_rows = torch.empty(0, info.hidden_width, dtype=dtype, device=self.model.device)
        with patched(self.model.sharding.head_outline):
            cost = self.head([], self.traits.transform).cost(no_rows, info.head_tile)
        return OutputCost(cost, self.traits.router_row_bytes)

    def sample_layout(self, shape: Shape) -> Layout:
        """Made-up sequences, laid out as this model's children are."""
        sequences = np.split(sample_tokens(self.model, shape.rows), shape.sequences)
        return side_by_side(sequences, packed=self.packed)

    def forward(
        self,
        layout: Layout,
        patches: Sequence[Patch],
        recorder: RouterRecorder | None = None,
        media: Sequence[Patch] = (),
    ) -> tuple[torch.Tensor, Transform]:
        """The head's input for these tokens as [rows, H], and the transform for its output. `media`
        are the patches that bring in the media for their placeholders."""
        ropes = self.model.dynamic_ropes
        with preserved([*map(vars, ropes), *map(buffer_table, ropes)]):
            if ropes:  # a short forward makes them forget the caller's last long one
                with without_saving(), self.tallies.unchanged():
                    self.model.forward(self.sample_layout(Shape(1, 1)), patches)
            hidden, response = self.model.forward(
                layout, [*patches, *media], recorder, self.tallies
            )
        return hidden, self.traits.transforms.of(response)

    def head(self, patches: Sequence[Patch], transform: Transform | None = None) -> Head:
        """The model's head under these patches, followed by the transform that a forward gave.

        Without a `transform`, a forward of a few tokens finds the one that the model applies now.
        """
        if transform is None:
            with RandomState(self.model.device).restored(), self.tallies.unchanged():
                transform = self.forward(self.sample_layout(_TINY_FORWARD), patches)[1]
        layer = self.model.head
        if self.plain_head:
            return linear_head(layer, transform)
        patches = [*patches, *self.model.sharding.head_unhooked]
        call = functools.partial(call_patched, patches, layer)
        vocabulary, device = self.model.vocabulary, self.model.device
        return module_head(layer, call, transform, vocabulary, device, self.limit_bytes)

    def run_child(
        self,
        child: Child,
        replays: Replays | None,
        carry: ChunkCarry | None = None,
        encodings: Encodings | None = None,
    ) -> tuple[torch.Tensor, list[ForwardOutput]]:
        """Runs one child, and returns the head's input and each request's outputs."""
        layout = lay_out(child.tree, carry)
        patches = self.model.snapshot(
            child.adapter, packed=child.tree.packed, recomputed_layers=child.recomputed_layers
        )
        specs = [request.spec for request in child.tree.requests]
        with_routers = any(spec.router_logits for spec in specs)
        media = [] if encodings is None else media_patches(self.model, child, encodings.of)
        forward = self.tallies.counting_once(
            functools.partial(self._child_forward, layout, patches, media, with_routers)
        )
        head: Head | None = None

        def read(
            hidden: torch.Tensor, transform: Transform, router_logits: torch.Tensor | None
        ) -> tuple[torch.Tensor, list[ForwardOutput]]:
            # Under FSDP2 the head's weights exist only once the forward has gathered them. A replay
            # uses the first forward's head, whatever has become of the transform since.
            nonlocal head
            if carry is not None and has_backward_hooks(self.model.modules):
                carry.pass_backward_through(hidden)
            head = head or self.head(patches, transform)
            return hidden, _read_child(head, hidden, router_logits, specs, layout.rows)

        if replays is not None and child.head_replayed:
            return replays.run(lambda: read(*forward()), keep=False, parts=child.replay_parts)
        if replays is not None and child.grad:
            return read(*replays.run(forward, keep=not child.replayed, parts=child.replay_parts))
        return read(*forward())

    def _child_forward(
        self, layout: Layout, patches: Sequence[Patch], media: Sequence[Patch], with_routers: bool
    ) -> tuple[torch.Tensor, Transform, torch.Tensor | None]:
        """What `forward` gives, and then the router logits if they are wanted."""
        if not with_routers:
            return *self.forward(layout, patches, None, media), None
        recorder = self.model.router_recorder()
        hidden, transform = self.forward(layout, patches, recorder, media)
        return hidden, transform, recorder.take(len(hidden))


def _placeholder_rows(child: Child) -> int:
    return sum(len(run.placeholders) for run in runs_of(child) if run.media)


def watch_for_backward(outputs: Iterable[ForwardOutput], monitor: MemoryMonitor) -> None:
    """The monitor needs the moment at which the caller's loss ends and its backward begins."""
    for node in nodes_of(outputs):
        node.register_prehook(monitor.backward_begins)


def _read_child(
    head: Head,
    hidden: torch.Tensor,
    router_logits: torch.Tensor | None,
    specs: Sequence[OutputSpec],
    rows: Sequence[Ints],
) -> list[ForwardOutput]:
    """Gives each request its outputs: the head's, and its part of the scores and router logits.

    `hidden` and `router_logits` have the child's rows, and each request has its `rows` of them.
    Scores and router logits are narrow. So each is one table for all the rows, from which one
    gather serves every request. `cost/child_memory.py` counts this, and has to change with it.
    """
    if head.transform.cut is not None:
        _check_within(head.transform.cut.kept, specs)
    if any(spec.scores for spec in specs):
        whole, every_row = OutputSpec(len(hidden), logits=True), np.arange(len(hidden))
        table, *outputs = read_outputs(head, hidden, [whole, *specs], [every_row, *rows])
        assert table.logits is not None
        _hand_out("scores", table.logits, specs, rows, outputs)
        del table
    else:
        outputs = read_outputs(head, hidden, specs, rows)
    if router_logits is not None:
        _hand_out("router_logits", router_logits, specs, rows, outputs)
    return outputs


def _check_within(vocabulary: int, specs: Sequence[OutputSpec]) -> None:
    """The inputs were checked against the whole head, before a forward showed where it is cut."""
    for spec in specs:
        needed = max(spec.top_k, 1)
        for tokens in (spec.targets, spec.support):
            if tokens is not None:
                needed = max(needed, int(tokens.max(initial=0)) + 1)
        if needed > vocabulary:
            raise ValueError(
                f"A request's target_tokens or top_k need {needed} logits, but the model cuts its "
                f"head's output to the first {vocabulary}."
            )


def _hand_out(
    name: str,
    table: torch.Tensor,
    specs: Sequence[OutputSpec],
    rows: Sequence[Ints],
    outputs: list[ForwardOutput],
) -> None:
    asking = [index for index, spec in enumerate(specs) if getattr(spec, name)]
    parts = gather(table, [rows[index][specs[index].returned] for index in asking])
    for index, part in zip(asking, parts, strict=True):
        field: dict[str, Any] = {name: part}
        outputs[index] = replace(outputs[index], **field)
