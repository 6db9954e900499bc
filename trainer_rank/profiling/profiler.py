"""Runs the probes when they are due, and makes the `MemoryModel` that follows from them."""

from collections import defaultdict
from collections.abc import Callable, Set
from dataclasses import replace
from functools import cache
from itertools import compress
from weakref import WeakSet

import torch
from torch.utils.checkpoint import CheckpointError

from trainer_rank.cost.child_memory import ChunkMemory
from trainer_rank.cost.loss_profile import LossModel
from trainer_rank.cost.media_memory import MediaMemory
from trainer_rank.cost.memory_model import MemoryModel
from trainer_rank.cost.plan_memory import PlanMemory
from trainer_rank.cost.profile import ModelProfile
from trainer_rank.cost.profile_file import ProfileStore
from trainer_rank.cost.profile_keys import ProfileKeys
from trainer_rank.cost.scaling import Scaling, Shape
from trainer_rank.execution.runner import Runner
from trainer_rank.memory import ledgers
from trainer_rank.model.checkpointing import UnrepeatableLayerError
from trainer_rank.model.layers import Checkpointing
from trainer_rank.model.mode import own_checkpointing
from trainer_rank.planning.plan import ForwardKey
from trainer_rank.profiling.probe import SECOND_PROBE, Prober, best_scaling
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.patching import any_listens, hook_tables
from trainer_rank.utils.torch_internals import have_hooks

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
        self,
        runner: Runner,
        keys: Set[ForwardKey],
        longest: int,
        limit_bytes: int,
        media: MediaMemory | None = None,
    ) -> MemoryModel:
        """The memory model for children with these keys, and requests of up to `longest` tokens."""
        model, names = runner.model, _profile_keys(runner, longest)
        entries = {}
        for key in sorted(keys):
            entries[key] = self._entry(Prober(runner, *key, names.past_window), names, limit_bytes)
            adapter, grad = key
            trains = entries[key].scaling.info.gradients or runner.traits.trains_other_tensors
            # The call's items with media may all be done.
            trains_encoders = media.gradients.get(key) if media else model.trains_its_input
            if grad and not trains and not trains_encoders:
                self._warn_once(
                    "Gradients were asked for, but every parameter of "
                    f"{model.adapters.describe(adapter)} is frozen. Set requires_grad on "
                    "them, or pass no_grad=True."
                )
        if runner.plain_head != names.plain_head:  # a probe met a transform that needs the other
            return self.memory_model(runner, keys, longest, limit_bytes, media)
        trained = {name: p for name, p in model.parameters.items() if p.requires_grad}
        with_hooks = compress(trained.items(), have_hooks(trained.values()))
        layers = len(model.layers.now())

        def probe_checkpointed(key: ForwardKey) -> ModelProfile | None:
            prober = Prober(runner, *key, names.past_window, layers)
            return self._checkpointed_entry(prober, entries[key], names, limit_bytes)

        @cache
        def find_chunks() -> ChunkMemory | None:
            sizes = runner.carried_sizes
            return None if sizes is None else ChunkMemory(sizes)

        plan_memory = PlanMemory(
            models=entries,
            without_gradient={name for name, p in trained.items() if p.grad is None},
            hooked={name for name, p in with_hooks if any_listens(hook_tables(p))},
            heads={key: runner.head_cost(entries[key].scaling.info) for key in keys},
            attention_bytes=runner.attention_bytes,
            unsharded=model.sharding.gathered,
            find_chunks=find_chunks,
            recomputable_layers=0 if names.mode in self._unrepeatable else layers,
            checkpoints_itself=model.checkpointing is Checkpointing.ON,
            probe_checkpointed=probe_checkpointed,
            media=media,
        )
        profile = self._store.profile
        loss_model = LossModel(profile.losses, plan_memory.head, longest)
        room = runner.offload.limit_bytes(model.device, limit_bytes)
        return MemoryModel(
            profile, names, plan_memory, loss_model, offload_limit_bytes=room, time=model.time
        )

    @interruptible
    def reprobe(
        self, runner: Runner, memory_model: MemoryModel, longest: int, limit_bytes: int
    ) -> bool:
        """Repeats the probes of `memory_model` that are in doubt, and replaces the wrong ones.

        A probe is in doubt if it was loaded from a file, or if another thread allocated while it
        ran. Returns whether any was replaced, in which case `memory_model` is out of date.
        """
        plan_memory, names, replaced = memory_model.plan_memory, memory_model.keys, False
        probed = [(key, 0, entry) for key, entry in plan_memory.models.items()]
        for key, checkpointed in plan_memory.checkpointed.items():
            if checkpointed is not None:
                probed.append((key, plan_memory.recomputable_layers, checkpointed))
        for key, layers, entry in probed:
            if entry.scaling in self._trusted:
                continue
            prober, name = Prober(runner, *key, names.past_window, layers), names.probe(key, layers)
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

    def _entry(self, prober: Prober, names: ProfileKeys, limit_bytes: int) -> ModelProfile:
        """The profile's entry for this prober, which is made or improved if that is due."""
        key, layers, profile = prober.key, prober.recomputed_layers, self._store.profile
        name = names.probe(key, layers)
        entry = profile.models.get(name)
        known = None if entry is None else entry.scaling
        scaling = self._probe(prober, name, known, limit_bytes)
        if entry is None or scaling is not known:
            replaces_stored = entry is not None and entry.replaces_stored
            entry = ModelProfile(scaling, replaces_stored=replaces_stored)
            for related in names.related_probes(key, layers) & profile.models.keys():
                entry.signatures_seen |= profile.models[related].signatures_seen
        profile.remember(name, entry)
        return entry

    @interruptible
    def _checkpointed_entry(
        self, prober: Prober, plain: ModelProfile, names: ProfileKeys, limit_bytes: int
    ) -> ModelProfile | None:
        """The entry with all layers checkpointed, or None if that probe fails. Both it and `plain`
        then say what each layer keeps, which an entry from `recompute="model"` does not."""
        try:
            checkpointed = self._entry(prober, names, limit_bytes)
            for layers, entry in (0, plain), (prober.recomputed_layers, checkpointed):
                if not entry.scaling.retained_from_layers:
                    again = replace(prober, recomputed_layers=layers)
                    new = self._probe(again, names.probe(again.key, layers), None, limit_bytes)
                    kept = new.retained_from_layers
                    entry.scaling = replace(entry.scaling, retained_from_layers=kept)
                    entry.saved = False
        except torch.OutOfMemoryError:
            return None
        except _UNREPEATABLE:
            self._unrepeatable.add(names.mode)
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


def _profile_keys(runner: Runner, longest: int) -> ProfileKeys:
    model = runner.model
    window = None if runner.packed else model.window
    return ProfileKeys(
        settings=model.mode(),
        packed=runner.packed,
        plain_head=runner.plain_head,
        past_window=window is not None and SECOND_PROBE.length <= window <= longest,
        fused_kernels=model.fused_kernels,
        varlen_scans=runner.traits.varlen_scans,
        is_hybrid=bool(model.mixers),
        own_checkpointing=own_checkpointing(model.layers.now()),
    )


def _compare(old: Scaling, new: Scaling, longest: int) -> tuple[bool, bool]:
    """Whether `new` shows `old` to be too high somewhere, and whether it shows it to be too low."""
    if new.probed.rows < old.probed.rows:
        # A smaller probe extrapolates less well. It only counts at the size that it measured.
        return _exceeds(old, new, new.probed, _TOLERANCE_OF_A_SMALLER_PROBE), False
    shapes = new.probed, Shape(1, longest)
    too_high = any(_exceeds(old, new, shape, _TOLERANCE) for shape in shapes)
    too_low = any(_exceeds(new, old, shape, _TOLERANCE) for shape in shapes)
    return too_high, too_low


def _exceeds(scaling: Scaling, other: Scaling, shape: Shape, tolerance: float) -> bool:
    """A figure that is small beside the forward's peak may differ by a fraction of that peak."""
    found, expected = _predictions(scaling, shape), _predictions(other, shape)
    forward, *_ = expected
    return any(a - b > tolerance * max(b, forward) for a, b in zip(found, expected, strict=True))


def _predictions(scaling: Scaling, shape: Shape) -> list[int]:
    """The `Peaks` at this shape, and then the most that a tile of the head takes."""
    head = 0
    for candidates in scaling.info.head_tile.values():
        for fixed, per_row in candidates:
            head = max(head, fixed + per_row * shape.rows)
    return [*scaling.at(shape), head]
