"""Runs the probes when they are due, and makes the `MemoryModel` that follows from them."""

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import replace
from weakref import WeakSet

import torch
from torch.utils.checkpoint import CheckpointError

from trainer_rank.cost.child_memory import ChunkMemory
from trainer_rank.cost.loss_profile import OutputSignature
from trainer_rank.cost.memory_model import LossModel, MemoryModel
from trainer_rank.cost.plan_memory import PlanMemory, Recomputation
from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.cost.scaling import Scaling, Shape
from trainer_rank.execution.recompute import UnrepeatableLayerError
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.model.checkpointing import Checkpointing
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.probe import SECOND_PROBE, Prober, best_scaling
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.keys import digest
from trainer_rank.utils.patching import any_listens, hook_tables

# By what fraction a repeated probe may differ from the earlier one, and still confirm it.
_TOLERANCE = 0.05
_TOLERANCE_OF_A_SMALLER_PROBE = 0.5
_UNREPEATABLE = UnrepeatableLayerError, CheckpointError


class Profiler:
    """Keeps the profile supplied with probes for the model as it is now.

    Memory depends on the model's *mode* (its dtype, autocast, checkpointing, trained parameters and
    so on) and on a child's adapter and gradient mode. Each combination is probed the first time it
    is seen, and once more if a later call has the memory for a larger probe.

    Where the layers are ours to checkpoint, a child with gradients has two probes: with no layer
    checkpointed, and with all. The second waits until a plan that recomputes is estimated.

    A probe can be wrong: a stored one may have counted another thread's tensors, or a hook that has
    since been removed. `reprobe` repeats those that are in doubt.
    """

    def __init__(self, store: ProfileStore, warn_once: Callable[[str], None]) -> None:
        self._store, self._warn_once = store, warn_once
        self._too_large: defaultdict[str, dict[Shape, int]] = defaultdict(dict)
        # What this process has measured or confirmed while no other thread allocated.
        self._trusted: WeakSet[Scaling] = WeakSet()
        self._unrepeatable: set[str] = set()  # the modes in which a recomputed layer went wrong

    def reset(self) -> None:
        self._unrepeatable.clear()
        self._too_large.clear()

    @interruptible
    def memory_model(
        self, runner: Runner, keys: Set[ForwardKey], longest: int, limit_bytes: int
    ) -> MemoryModel:
        """The memory model for children with these keys, and requests of up to `longest` tokens."""
        plain_head, past_window = runner.plain_head, _past_window(runner, longest)
        mode = _mode(runner, packed=runner.packed, past_window=past_window)
        entries = {}
        for key in sorted(keys):
            entries[key] = self._entry(Prober(runner, *key, past_window), mode, limit_bytes)
            adapter, grad = key
            trains = entries[key].scaling.info.gradients or runner.traits.trains_other_tensors
            if grad and not trains:
                self._warn_once(
                    "Gradients were asked for, but every parameter of "
                    f"{runner.model.adapters.describe(adapter)} is frozen. Set requires_grad on "
                    "them, or pass no_grad=True."
                )
        if runner.plain_head != plain_head:  # a probe met a transform that needs the other head
            return self.memory_model(runner, keys, longest, limit_bytes)
        parameters = runner.model.parameters.items()
        absent = {name for name, p in parameters if p.requires_grad and p.grad is None}
        hooked = {name for name, p in parameters if p.requires_grad and any_listens(hook_tables(p))}
        heads = {key: runner.head_cost(entries[key].scaling.info) for key in keys}
        layers = len(runner.model.layers.now())

        def with_checkpointing(key: ForwardKey) -> ModelProfile | None:
            prober = Prober(runner, *key, past_window, layers)
            return self._checkpointed_entry(prober, entries[key], mode, limit_bytes)

        recomputation = Recomputation(
            layers=0 if mode in self._unrepeatable else layers,
            own_layers=runner.model.layers.own_checkpointing().layers,
            by_the_model=runner.model.checkpointing is Checkpointing.ON,
            probe=with_checkpointing,
        )
        chunks = None if runner.carried_sizes is None else ChunkMemory(runner.carried_sizes)
        plan_memory = PlanMemory(
            entries,
            heads,
            absent,
            runner.attention_bytes,
            runner.model.sharding.gathered,
            hooked,
            chunks,
            recomputation,
        )
        profile = self._store.profile
        loss_model = LossModel(profile.losses, plan_memory, longest)
        room = runner.offload.limit_bytes(runner.model.device, limit_bytes)
        return MemoryModel(
            profile, mode, plan_memory, loss_model, offload_limit_bytes=room, time=runner.model.time
        )

    @interruptible
    def reprobe(
        self, runner: Runner, memory_model: MemoryModel, longest: int, limit_bytes: int
    ) -> bool:
        """Repeats the probes of `memory_model` that are in doubt, and replaces the wrong ones.

        A probe is in doubt if it was loaded from a file, or if another thread allocated while it
        ran. Returns whether any was replaced, in which case `memory_model` is out of date.
        """
        past_window, replaced = _past_window(runner, longest), False
        plain, recomputation = (
            memory_model.plan_memory.models,
            memory_model.plan_memory.recomputation,
        )
        probed = [(key, 0, entry) for key, entry in plain.items()]
        probed += [
            (key, recomputation.layers, entry)
            for key, entry in recomputation.models.items()
            if entry
        ]
        for key, layers, entry in probed:
            if entry.scaling in self._trusted:
                continue
            prober = Prober(runner, *key, past_window, layers)
            name = _name(prober, memory_model.mode)
            try:
                new = self._probe(prober, name, None, limit_bytes)
            except (torch.OutOfMemoryError, *_UNREPEATABLE):
                continue
            too_high, too_low = _compare(entry.scaling, new, longest)
            if too_high or (too_low and new in self._trusted):
                seen = set(entry.signatures_seen)
                entry = ModelProfile(new, signatures_seen=seen, replaces_stored=True)
                self._store.profile.remember(name, entry)
                replaced = True
            elif new in self._trusted and new.probed.rows >= entry.scaling.probed.rows:
                self._trusted.add(entry.scaling)
        return replaced

    def _entry(self, prober: Prober, mode: str, limit_bytes: int) -> ModelProfile:
        """The profile's entry for this prober, which is made or improved if that is due."""
        name, profile = _name(prober, mode), self._store.profile
        entry = profile.models.get(name)
        known = None if entry is None else entry.scaling
        scaling = self._probe(prober, name, known, limit_bytes)
        if entry is None or scaling is not known:
            entry = ModelProfile(scaling, replaces_stored=bool(entry and entry.replaces_stored))
            # A loss that was seen under the model's own checkpointing, or with other kernels, is
            # no less known now.
            for other in {digest((mode, prober.key)), _name_without_kernels(prober, mode)} - {name}:
                if other in profile.models:
                    entry.signatures_seen |= profile.models[other].signatures_seen
            if prober.runner.packed and prober.runner.model.mixers:
                entry.signatures_seen |= self._seen_as_padded_rows(prober)
        profile.remember(name, entry)
        return entry

    def _seen_as_padded_rows(self, prober: Prober) -> set[OutputSignature]:
        """Earlier releases ran hybrids as padded rows. A loss that they saw is still known."""
        runner, models = prober.runner, self._store.profile.models
        modes = (_mode(runner, packed=False, past_window=past) for past in (False, True))
        entries = (models.get(digest((mode, prober.key))) for mode in modes)
        return {signature for entry in entries if entry for signature in entry.signatures_seen}

    @interruptible
    def _checkpointed_entry(
        self, prober: Prober, plain: ModelProfile, mode: str, limit_bytes: int
    ) -> ModelProfile | None:
        """The entry with all layers checkpointed, or None if that probe fails. Both it and `plain`
        then say what each layer keeps, which an entry from an older file does not."""
        try:
            checkpointed = self._entry(prober, mode, limit_bytes)
            for one, entry in (replace(prober, recomputed_layers=0), plain), (prober, checkpointed):
                if not entry.scaling.retained_from_layers:
                    kept = self._probe(
                        one, _name(one, mode), None, limit_bytes
                    ).retained_from_layers
                    entry.scaling, entry.saved = (
                        replace(entry.scaling, retained_from_layers=kept),
                        False,
                    )
        except torch.OutOfMemoryError:
            return None
        except _UNREPEATABLE:
            self._unrepeatable.add(mode)
            self._warn_once(
                f"No layer of {prober.runner.model.name} is recomputed, because one gives other "
                "results when it runs again. A hook or a module in it may keep state."
            )
            return None
        return checkpointed

    def _probe(self, prober: Prober, name: str, known: Scaling | None, limit_bytes: int) -> Scaling:
        device = prober.runner.model.device
        with ledgers.held_to(device, limit_bytes), ledgers.meter(device) as meter:
            scaling = best_scaling(prober, known, limit_bytes, self._too_large[name])
        if scaling is not known and not meter.read().other_threads_child_peak_bytes:
            self._trusted.add(scaling)
        return scaling


def _mode(runner: Runner, *, packed: bool, past_window: bool) -> str:
    return digest((runner.model.mode(), packed, runner.plain_head, past_window))


def _name(prober: Prober, mode: str) -> str:
    """The key of a probe in the profile. Fused kernels are named here and not in the mode, which is
    also the floors' key: stored floors name none, and must go on gating their plans."""
    runner = prober.runner
    kernels = list(runner.model.fused_kernels)
    if runner.traits.varlen_scans:
        kernels.append("varlen scans")
    name = _name_without_kernels(prober, mode)
    return digest((name, *kernels)) if kernels else name


def _name_without_kernels(prober: Prober, mode: str) -> str:
    """A probe that checkpoints just as the model's own settings would is shared with
    `recompute="model"`, and so with the profiles of earlier releases."""
    own = prober.runner.model.layers.own_checkpointing()
    if not prober.grad or (own.is_like_ours and own.layers == prober.recomputed_layers):
        return digest((mode, prober.key))
    return digest((mode, prober.key, prober.recomputed_layers))


def _past_window(runner: Runner, longest: int) -> bool:
    """Whether padded rows this long pass the model's sliding window."""
    window = None if runner.packed else runner.model.window
    return window is not None and SECOND_PROBE.length <= window <= longest


def _compare(old: Scaling, new: Scaling, longest: int) -> tuple[bool, bool]:
    """Whether `new` shows `old` to be too high somewhere, and whether it shows it to be too low."""
    if new.probed.rows < old.probed.rows:
        # A smaller probe extrapolates less well. It only counts at the size that it measured.
        return _exceeds(old, new, new.probed, _TOLERANCE_OF_A_SMALLER_PROBE), False
    shapes = new.probed, Shape(1, longest)
    too_high = any(_exceeds(old, new, shape, _TOLERANCE) for shape in shapes)
    too_low = any(_exceeds(new, old, shape, _TOLERANCE) for shape in shapes)
    return too_high, too_low


def _exceeds(one: Scaling, other: Scaling, shape: Shape, tolerance: float) -> bool:
    """A figure that is small beside the forward's peak may differ by a fraction of that peak."""
    found, expected = _predictions(one, shape), _predictions(other, shape)
    forward, *_ = expected
    return any(a - b > tolerance * max(b, forward) for a, b in zip(found, expected, strict=True))


def _predictions(scaling: Scaling, shape: Shape) -> list[int]:
    """The `Peaks` at this shape, and then the most that a chunk of the head takes."""
    chunk = (candidate for variant in scaling.info.head_chunk.values() for candidate in variant)
    head = max((fixed + per_row * shape.rows for fixed, per_row in chunk), default=0)
    return [*scaling.at(shape, [0] * len(scaling.attention_calls)), head]
