"""Decides when a call's media are inspected, checked and measured, and remembers the results."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence, Set
from contextlib import AbstractContextManager
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import chain
from weakref import WeakKeyDictionary

from torch import nn

from trainer_rank.cost.media_memory import EncoderBytes, MediaMemory, MediaSize
from trainer_rank.execution.runner import Runner
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.media import inspect_media, why_not_shared
from trainer_rank.model.checks.trials import in_lockstep
from trainer_rank.model.media.encoding import Encoding
from trainer_rank.planning.plan import EncoderPlan, ForwardKey
from trainer_rank.profiling.encoder_probe import EncoderProbe, EncoderProbes
from trainer_rank.profiling.self_checks import leaving_no_trace, set_up_of
from trainer_rank.requests import Request
from trainer_rank.utils.cleanup import interruptible

# A block in which an error is about this request, and names it.
About = Callable[[Request], AbstractContextManager[object]]

_SET_UPS, _SIZES = 8, 4096  # that are remembered


@dataclass(eq=False)
class _Known:
    """What has been found for one set-up of the model."""

    sizes: dict[bytes, MediaSize] = field(default_factory=dict)  # by signature
    why_alone: dict[Hashable, str | None] = field(default_factory=dict)  # by kind
    verdicts: WeakKeyDictionary[nn.Module, bool] = field(default_factory=WeakKeyDictionary)
    probes: defaultdict[Hashable, EncoderProbes] = field(
        default_factory=lambda: defaultdict(EncoderProbes)
    )

    @property
    def divisible(self) -> frozenset[nn.Module]:
        """The towers that may be given one image at a time."""
        return frozenset(tower for tower, is_apart in self.verdicts.items() if is_apart)

    def by_signature(self, requests: Sequence[Request]) -> dict[bytes, Request]:
        """The first request for each signature. If too many sizes are known, only theirs stay."""
        found = {r.media.signature: r for r in reversed(requests) if r.media}
        if len(self.sizes) > _SIZES:
            self.sizes = {key: size for key, size in self.sizes.items() if key in found}
        return found


class MediaProfiler:
    """Does for media what `SelfChecks` and `Profiler` do for text."""

    def __init__(self, warn_once: Callable[[str], None]) -> None:
        self._warn_once = warn_once
        self._by_set_up: dict[Hashable, _Known] = {}

    def reset(self) -> None:
        for known in self._by_set_up.values():
            known.probes.clear()

    @interruptible
    def runner(
        self, runner: Runner, requests: Sequence[Request], limit_bytes: int, about: About
    ) -> Runner:
        """`runner`, for a call in which these `requests` have media. It raises if the model cannot
        run one of them. FSDP2's ranks must all call it, with any requests or none."""
        model = runner.model
        if not (model.placeholder_ids and model.sharding.on_any_rank(bool(requests))):
            return runner
        known = self._known(model)
        by_signature = known.by_signature(requests)
        kinds = {(r.media.content.kind, runner.packed) for r in by_signature.values() if r.media}
        is_due = by_signature.keys() - known.sizes.keys() or kinds - known.why_alone.keys()
        if model.sharding.on_any_rank(bool(is_due)):
            with leaving_no_trace(model, limit_bytes):
                _check(runner, by_signature.values(), known, about)

        traits, sizes = runner.traits, {key: known.sizes[key] for key in by_signature}
        if why := next(filter(None, map(known.why_alone.get, sorted(kinds))), None):
            self._warn_once(
                f"With media, {model.name} runs each request in its own forward, because {why}."
            )
            traits = replace(traits, why_alone=traits.why_alone or why)
        traits = replace(traits, has_two_way_media=any(size.is_two_way for size in sizes.values()))
        return replace(
            runner,
            model=model.with_trained_input() if _trained_parameters(model) else model,
            traits=traits,
            media_sizes=sizes,
            divisible_towers=known.divisible,
            joins_encoders=model.under_fsdp2,
        )

    @interruptible
    def memory(
        self,
        runner: Runner,
        requests: Iterable[Request],
        limit_bytes: int,
        joined: Set[ForwardKey] = frozenset(),
    ) -> MediaMemory | None:
        """The memory of the media of `requests`, if any has some, or if another of FSDP2's ranks
        may have some with one of the `joined` keys. `runner` must come from this object. A plan of
        the encoders is measured only once an estimate asks for it."""
        having = [request for request in requests if request.media]
        if not having and not runner.joins_encoders:
            return None
        joined = joined if runner.joins_encoders else frozenset()
        return self._memory(runner.model, runner.media_sizes, having, limit_bytes, joined)

    @interruptible
    def for_sampling(
        self, model: CausalLM, requests: Sequence[Request], limit_bytes: int, about: About
    ) -> tuple[MediaMemory, Set[nn.Module]]:
        """The memory of the media of `requests`, and the divisible towers. Sampling has its own
        check, so they are only inspected. It raises if the model cannot run one of them.
        FSDP2's ranks must all call it."""
        known = self._known(model)
        by_signature = known.by_signature(requests)
        new = [request for key, request in by_signature.items() if key not in known.sizes]
        if model.sharding.on_any_rank(bool(new)):
            with leaving_no_trace(model, limit_bytes), model.whole_encoders():
                for request in sorted(new, key=lambda request: request.item):
                    assert request.media is not None
                    with about(request):
                        size = inspect_media(model, request.media, known.verdicts)[0]
                    known.sizes[request.media.signature] = size
        sizes = {key: known.sizes[key] for key in by_signature}
        return self._memory(model, sizes, requests, limit_bytes, frozenset()), known.divisible

    def _memory(
        self,
        model: CausalLM,
        sizes: Mapping[bytes, MediaSize],
        requests: Sequence[Request],
        limit_bytes: int,
        joined: Set[ForwardKey],
    ) -> MediaMemory:
        distinct = {(r.adapter, r.grad, r.media.signature): r for r in requests if r.media}
        known, mode = self._known(model), model.mode()
        plans = [EncoderPlan.KEPT, EncoderPlan.REPLAYED]
        if model.front_end.layers:
            plans.append(EncoderPlan.RECOMPUTED)

        def size_of(request: Request) -> MediaSize:
            assert request.media is not None
            return sizes[request.media.signature]

        def probes_of(request: Request, plan: EncoderPlan) -> EncoderProbes:
            assert request.media is not None
            kind = request.media.content.kind
            return known.probes[mode, request.adapter, request.grad, kind, plan]

        def predict(request: Request, plan: EncoderPlan) -> EncoderBytes:
            """The largest media that are not covered yet go first, since they may cover these."""
            probes = probes_of(request, plan)
            is_leanest = plan is plans[-1] or not (request.grad and trained)
            alike = (other for other in largest_first if probes_of(other, plan) is probes)
            for other in chain(alike, [request]):
                found = probes.predict(size_of(request), limit_bytes, is_leanest=is_leanest)
                if found is not None:
                    return found
                if probes.predict(size_of(other), limit_bytes, is_leanest=is_leanest) is None:
                    probe = EncoderProbe(model, other, plan, known.divisible, limit_bytes)
                    probes.measure(probe, size_of(other))
            return predict(request, plan)

        largest_first = sorted(distinct.values(), key=lambda r: size_of(r).extent, reverse=True)
        trained = _trained_parameters(model)
        keys: set[ForwardKey] = {(request.adapter, request.grad) for request in largest_first}
        gradients: dict[ForwardKey, dict[str, int]] = {key: {} for key in keys}
        for request in largest_first if trained else ():
            for plan in plans if request.grad else ():
                if predict(request, plan).retained:  # or it did not fit, and had no backward
                    gradients[request.adapter, True] |= probes_of(request, plan).gradients
                    break
            else:
                gradients[request.adapter, request.grad] |= trained if request.grad else {}
        # Any rank's media give every rank its shards of the gradients.
        gradients |= {(adapter, True): trained for adapter, grad in joined if grad}
        whole = model.sharding.whole_bytes(model.front_end.parts, model.front_end.own_parts)
        return MediaMemory(sizes, predict, gradients, plans, model.time.layers, whole)

    def _known(self, model: CausalLM) -> _Known:
        key = set_up_of(model)
        known = self._by_set_up[key] = self._by_set_up.pop(key, _Known())
        if len(self._by_set_up) > _SET_UPS:
            del self._by_set_up[next(iter(self._by_set_up))]
        return known


def _trained_parameters(model: CausalLM) -> dict[str, int]:
    """The bytes of the gradient of each parameter outside the language model that may get one."""
    front_end = model.front_end
    inside = {id(p) for part in (front_end.language_model, model.head) for p in part.parameters()}
    inside -= {id(p) for part in front_end.encoders for p in part.parameters()}
    return {
        name: model.sharding.gradient_bytes(parameter)
        for name, parameter in model.parameters.items()
        if parameter.requires_grad and id(parameter) not in inside
    }


def _check(runner: Runner, requests: Iterable[Request], known: _Known, about: About) -> None:
    """Inspects what is new. The smallest media of each new kind then serve for its check."""
    model = runner.model
    new_kinds: dict[Hashable, tuple[Request, Encoding]] = {}
    with model.whole_encoders():
        for request in sorted(requests, key=lambda r: r.media.placeholders[-1] if r.media else 0):
            media = request.media
            assert media is not None
            kind = media.content.kind, runner.packed
            is_new_kind = kind not in known.why_alone and kind not in new_kinds
            if media.signature in known.sizes and not is_new_kind:
                continue
            with about(request):
                known.sizes[media.signature], encoding = inspect_media(model, media, known.verdicts)
            if is_new_kind:
                new_kinds[kind] = request, encoding
            del encoding

    def check(request: Request, encoding: Encoding) -> str | None:
        assert request.media is not None
        with about(request):
            return why_not_shared(model, request.media, encoding, packed=runner.packed)

    found = in_lockstep(model, [partial(check, *sample) for sample in new_kinds.values()])
    known.why_alone.update(zip(new_kinds, found, strict=True))
