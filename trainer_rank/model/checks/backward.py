"""Checks that a model's backward is linear in the gradient that it is given, row by row.

Micro-batches, shared prefixes and chunks all rest on that: they add gradients up in another order
than one backward would. A loss that an autograd function injects breaks it, and so does a hook that
clamps a gradient. No plan can then give the result of the user's whole batch.
"""

import math
from collections import defaultdict
from collections.abc import Sequence
from contextlib import ExitStack, suppress
from dataclasses import replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch.autograd.graph import Node

from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.memory import ledgers
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.checks.size import Work
from trainer_rank.model.checks.traits import ModelTraits
from trainer_rank.model.checks.trials import Choices, layer_tolerance, sample_tokens, side_by_side
from trainer_rank.model.draws import HeldDraws
from trainer_rank.model.no_trace import OwnBackward
from trainer_rank.utils.checking import Tolerances
from trainer_rank.utils.device import upload
from trainer_rank.utils.patching import patched, silenced
from trainer_rank.utils.precision import gradient_mode
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import backward_hook_tables

_LENGTH = 7
# A backward at size costs as much as training on it.
MOST_BACKWARD_ROWS, _MOST_PADDED_LENGTH = 1024, 256
_LOGITS = 64  # that get a gradient
# Powers of two, so that multiplying by them rounds nothing. A clamp lies between them, or it
# holds back both.
_SMALL, _LARGE = 2.0**-8, 2.0**8
_NEGLIGIBLE = 0.05  # a norm below this fraction of the typical one may be all rounding

_FOREIGN = "a trained tensor"  # one that is none of the model's parameters
_WHY = "a sequence gets other gradients beside another than alone"

_Norms = dict[Node, float]  # of the gradient that reaches each trained tensor


def check_linearity(model: CausalLM, traits: ModelTraits) -> ModelTraits:
    """Raises if the backward is not linear."""
    backwards = _Backwards(model, traits)
    with backwards.own.aliased():
        backwards.check_linearity(packed=traits.packed)
    return replace(traits, trains_other_tensors=backwards.reach_other_tensors)


def check_gradients_by_row(
    model: CausalLM, traits: ModelTraits, work: Work, limit_bytes: int
) -> ModelTraits:
    """The traits that hold if a sequence's gradient may depend on the rows around it."""
    backwards = _Backwards(model, traits)
    # Without room for two short sequences, no child has two either.
    with backwards.own.aliased(), suppress(torch.OutOfMemoryError):
        if traits.packed:
            # Positions stay small, so that only the rows differ.
            alone, rows = backwards.alone(limit_bytes, packed=True)
            others = [_LENGTH] * (min(rows, work.rows, MOST_BACKWARD_ROWS) // _LENGTH - 2)
            if backwards.differs_around(others, alone, packed=True):
                traits = replace(traits, why_not_packed=_WHY)
        if not traits.packed and traits.why_alone is None:
            alone, rows = backwards.alone(limit_bytes, packed=False)
            # Past a limit on the length, requests are not padded.
            limits = [work.longest, model.rope_length_limit, traits.length_limit, rows // 3]
            longest = min(_MOST_PADDED_LENGTH, *(limit for limit in limits if limit is not None))
            if backwards.differs_around([max(_LENGTH, longest)], alone, packed=False):
                traits = replace(traits, why_alone=_WHY)
    return traits


class _Backwards:
    """Runs forwards and backwards of a sample, and keeps only the norms of their gradients."""

    def __init__(self, model: CausalLM, traits: ModelTraits) -> None:
        self._model, self._is_repeatable = model, traits.why_alone is None
        self._sample, self._choices = sample_tokens(model, _LENGTH), Choices(_LENGTH)
        self._tolerance = 0.0  # each forward sets it
        self.own = OwnBackward(model)
        self.reach_other_tensors = False  # than the model's parameters

    def check_linearity(self, *, packed: bool) -> None:
        finding = self._not_linear(packed)
        if finding is None:
            return
        hooked = self._module_whose_hook_is_not_linear(packed)
        if hooked is not None:
            finding = f"A backward hook on {hooked or 'the model'} is not linear"
        raise TrainerRankRuntimeSupportError(
            f"The backward of {self._model.name} is not linear in the gradient that it is given, "
            f"so the update would depend on the micro-batches. {finding}. If the model injects a "
            "loss in its backward, switch that off and add the loss in your loop, as from "
            "router_logits. If a hook clamps or clips a gradient, do that to the parameters' "
            "gradients after the last backward, as max_grad_norm does."
        )

    def _not_linear(self, packed: bool) -> str | None:
        """A sentence on where that shows, if it does."""
        for node, norm in self._norms(0.0, packed).items():
            if norm > 0:
                return f"A backward of zeros gives {self._name_of(node)} a gradient"
        if self._is_repeatable:
            small, large = self._norms(_SMALL, packed), self._norms(_LARGE, packed)
            expected = {node: norm * _LARGE / _SMALL for node, norm in small.items()}
            tolerance = max(Tolerances.SCALED_GRADIENT, self._tolerance)
            if differing := _first_difference(large, expected, tolerance):
                return f"The gradient of {self._name_of(differing)} does not scale with it"
        return None

    def _module_whose_hook_is_not_linear(self, packed: bool) -> str | None:
        named = self._model.module.named_modules()
        tables = {name: backward_hook_tables(module) for name, module in named}

        def fails_with_only(kept: str | None) -> bool:
            others = [table for name in tables if name != kept for table in tables[name]]
            with silenced(others):
                return self._not_linear(packed) is not None

        hooked = [name for name in tables if any(tables[name])]
        if not hooked or fails_with_only(None):
            return None
        return next(filter(fails_with_only, hooked), None)

    def alone(self, limit_bytes: int, *, packed: bool) -> tuple[_Norms, int]:
        """The sample's norms, and about how many rows a backward has the memory for."""
        self._choices = Choices(_LENGTH)
        with ledgers.meter(self._model.device) as meter:
            norms = self._norms(1.0, packed)
        return norms, _LENGTH * limit_bytes // (2 * max(1, meter.read().peak_bytes))

    def differs_around(self, other_lengths: Sequence[int], alone: _Norms, *, packed: bool) -> bool:
        """Whether the sample, before and after other sequences, gives twice its gradients."""
        found, twice = self._norms(1.0, packed, other_lengths), {}
        for node in alone.keys() & found.keys():
            # What leads to a foreign tensor may still have a row for each token. Two copies of
            # those rows have a norm that is the root of two times as large.
            least = 2.0 if self._name_of(node) != _FOREIGN else math.sqrt(2)
            twice[node] = min(max(found[node], least * alone[node]), 2 * alone[node])
        tolerance = Tolerances.GRADIENT_BESIDE_OTHERS * self._tolerance
        return _first_difference(found, twice, tolerance) is not None

    def _norms(
        self, scale: float, packed: bool, other_lengths: Sequence[int] | None = None
    ) -> _Norms:
        """From a backward that gives the sample's logits a gradient of this scale. With
        `other_lengths`, it stands on both sides of such sequences, which are given zeros."""
        model, sequences = self._model, [self._sample]
        if other_lengths is not None:
            sequences += [sample_tokens(model, length)[::-1] for length in other_lengths]
            sequences.append(self._sample)
        layout = side_by_side(sequences, packed=packed)
        copies = [layout.rows[0]] if other_lengths is None else [layout.rows[0], layout.rows[-1]]
        patches = model.repeatable(packed=packed)
        with gradient_mode(True), RandomState(model.device).restored():
            with model.sharding.forward() as order, ExitStack() as modes:
                if other_lengths is None:
                    modes.enter_context(self._choices)
                else:
                    for rows in copies:
                        same = self._choices.repeated(layout.tokens.size, rows, self._tolerance)
                        modes.enter_context(same)
                modes.enter_context(HeldDraws())
                hidden, _ = model.forward(layout, patches)
                self._tolerance = layer_tolerance(model, hidden)
                with patched([*patches, *model.sharding.head_unhooked]):
                    scores = [model.head(hidden[upload(rows, model.device)]) for rows in copies]
                loss = scale * sum(map(_weighted_sum, scores), hidden.new_zeros(()))
                del hidden, scores
            if not loss.requires_grad:
                return {}
            squares: defaultdict[Node, float] = defaultdict(float)
            own, foreign = self.own.graph([loss])
            self.reach_other_tensors = any(map(_takes_a_gradient, foreign))
            with ExitStack() as hooks:
                for node in own:
                    # The gradient of a foreign tensor is not computed, so what leads to it counts.
                    targets = [target for target, _ in node.next_functions if target in foreign]
                    if not node.next_functions:  # it adds to a parameter's gradient
                        targets = [node]
                    for target in targets:
                        add = partial(_add_squares, squares, target)
                        hooks.enter_context(node.register_prehook(add))
                self.own.run(loss, order)
        return {node: math.sqrt(square) for node, square in squares.items()}

    def _name_of(self, node: Node) -> str:
        return self.own.names.get(id(getattr(node, "variable", None)), _FOREIGN)


def _weighted_sum(logits: torch.Tensor) -> torch.Tensor:
    some = logits[:, :_LOGITS].float()
    weights = np.cos(np.arange(some.numel(), dtype=np.float32)).reshape(some.shape)
    return (some * upload(weights, some.device)).sum()


def _takes_a_gradient(node: Node) -> bool:
    """An empty leaf only stands in for frozen embeddings: see `release_embedding_leaf`."""
    leaf = getattr(node, "variable", None)
    return leaf is None or leaf.numel() > 0


def _add_squares(squares: defaultdict[Node, float], key: Node, gradients: Any) -> None:
    for gradient in gradients:
        if gradient is not None:
            squares[key] += float(torch.linalg.vector_norm(gradient, dtype=torch.float64)) ** 2


def _first_difference(found: _Norms, expected: _Norms, tolerance: float) -> Node | None:
    """A norm that is not finite is passed over: float16 may overflow."""
    pairs = {node: (found[node], norm) for node, norm in expected.items() if node in found}
    pairs = {node: pair for node, pair in pairs.items() if all(map(math.isfinite, pair))}
    least = _NEGLIGIBLE * float(np.median([norm for _, norm in pairs.values()] or [0]))
    for node, (norm, wanted) in pairs.items():
        if abs(norm - wanted) > tolerance * max(wanted, least):
            return node
    return None
