"""Makes a hybrid model's recurrent and convolution layers follow a packed tree.

Such a layer is a *mixer*. Most of it works on each row alone, and runs on the packed rows as it is.
Only its convolution and its scan mix rows. While a mixer's forward runs, those functions are
replaced in its Python module by stand-ins, which call the originals along the tree.

Architectures share a few such functions under the same names, by which they are found. Nothing here
is trusted: a model that mixes rows in any other way fails the self-check, and so does a kernel that
does not behave as described.

The model's cache is not used. Through it, a layer gives its state only after the last row of a
batch, so prompts of different lengths could not share a launch. In the scan itself, padding can be
made to leave the state alone.
"""

import functools
import itertools
import math
import sys
from collections.abc import Callable, Hashable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from trainer_rank.attention.layout import Layout, NotPackableError
from trainer_rank.model.checks.scan import forms_of, problem_as_varlen
from trainer_rank.model.recurrence import Operand, Scan, Walk, convolve, scan_along
from trainer_rank.utils.cleanup import interruptible
from trainer_rank.utils.messages import warn
from trainer_rank.utils.modules import by_class
from trainer_rank.utils.patching import Function, Patch, on_this_thread, patched, shadow

Namespace = dict[str, Any]

_CONVOLUTION = "causal_conv1d_fn"
# A whole layer in one kernel, which models try in train mode. If it returns None, they call the
# convolution and the scan.
_FUSED_LAYER = "mamba2_split_conv1d_scan_combined"
# Makes the padding mask for recurrent layers, and reads from the device whether there is padding.
_PADDING_MASK = "create_recurrent_attention_mask"
# The package whose kernel each function hands over to, if that is installed.
_PACKAGES = {
    "torch_chunk_gated_delta_rule": "fla",
    "chunk_kimi_delta_attention": "fla",
    "mamba2_chunk_scan": "mamba_ssm",
    _CONVOLUTION: "causal_conv1d",
}
# In a batch, every segment is padded to whole blocks. So a model's larger block size is lowered to
# this one, which changes only the rounding.
_BLOCK_ROWS = 64

_is_varlen: dict[Hashable, bool] = {}  # by kernel, and the forms of its arguments


class Mixers:
    """A model's mixers. It is false for a model that has none.

    Args:
        modules: All of the model's.
        uncompiled: The patches that take `torch.compile` off them.
    """

    def __init__(self, modules: Sequence[nn.Module], uncompiled: Sequence[Patch]) -> None:
        self._found: dict[nn.Module, Namespace] = {}  # each with its Python module's functions
        for module in by_class(modules, _functions_beside):
            if space := _functions_of_mixer(module):
                self._found[module] = space
        self.modules, self._uncompiled = self._found.keys(), uncompiled
        self._on_scan: Callable[[Scan], None] | None = None

    def __bool__(self) -> bool:
        return bool(self._found)

    @property
    def packages(self) -> set[str]:
        """Those that have fused kernels for them, whether or not they are installed."""
        used = (name for space in self._found.values() for name in _PACKAGES if name in space)
        return {_PACKAGES[name] for name in used}

    def watched_by(self, on_scan: Callable[[Scan], None]) -> AbstractContextManager[None]:
        """Inside the block, `on_scan` gets each scan before it runs."""
        return patched([(vars(self), "_on_scan", on_scan)])

    def patches(self, layout: Layout, device: torch.device) -> Iterator[Patch]:
        """Those for one forward of `layout`. Padded rows need none."""
        if not self._found or layout.positions is None:
            return
        walk = Walk(layout, device)
        with patched(self._uncompiled):
            forwards = [mixer.forward for mixer in self._found]
        for index, (mixer, space) in enumerate(self._found.items()):
            forward = _AlongTree(forwards[index], space, walk, index, self._on_scan)
            yield shadow(mixer, "forward", forward)
        for space in {id(space): space for space in self._found.values()}.values():
            if _PADDING_MASK in space:
                yield on_this_thread(space, _PADDING_MASK, _no_padding)


def _functions_of_mixer(module: nn.Module) -> Namespace | None:
    """Every mixer has a convolution of its own, which PEFT may have wrapped."""
    if (space := _functions_beside(module)) is None:
        return None
    parts = (getattr(part, "base_layer", part) for part in module.children())
    return space if any(isinstance(part, nn.Conv1d) for part in parts) else None


def _functions_beside(module: nn.Module) -> Namespace | None:
    bases = type(module).__mro__
    spaces = (getattr(sys.modules.get(base.__module__), "__dict__", {}) for base in bases)
    return next((space for space in spaces if _CONVOLUTION in space), None)


def _no_padding(*_args: Any, **_kwargs: Any) -> None:
    """A packed child has no padding, and so needs no mask for it."""


@dataclass(frozen=True, eq=False)
class _AlongTree:
    """Stands in for one mixer's `forward`, in one child."""

    forward: Function
    space: Namespace
    walk: Walk
    index: int
    on_scan: Callable[[Scan], None] | None

    @interruptible
    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A key names one convolution's or scan's state, the same in every chunk and recomputation.
        keys = (("mixer", self.index, call) for call in itertools.count())
        stand_ins: dict[str, Function] = {
            _CONVOLUTION: functools.partial(self._convolve, keys),
            _FUSED_LAYER: lambda *_args, **_kwargs: None,
        }
        for name, describe in _SCANS.items():
            stand_ins[name] = functools.partial(self._scan, keys, describe)
        names = stand_ins.keys() & self.space.keys()
        with patched(on_this_thread(self.space, name, stand_ins[name]) for name in names):
            return self.forward(*args, **kwargs)

    def _convolve(
        self,
        keys: Iterator[Hashable],
        original: Function,
        inputs: torch.Tensor,
        weight: torch.Tensor,
        /,
        *args: Any,
        **options: Any,
    ) -> torch.Tensor:
        def kernel(stream: torch.Tensor) -> Any:
            return original(stream, weight, *args, **options)

        reach = (weight.shape[-1] - 1) * options.get("dilation", 1)
        return convolve(self.walk, next(keys), kernel, inputs, reach) if reach else kernel(inputs)

    def _scan(
        self, keys: Iterator[Hashable], describe: Function, /, *args: Any, **options: Any
    ) -> Any:
        scan, as_returned = describe(*args, **options)
        if self.on_scan is not None:
            self.on_scan(scan)
        return as_returned(scan_along(self.walk, next(keys), scan))


def _delta_rule(
    kernel: Function,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    g: torch.Tensor,
    beta: torch.Tensor,
    *,
    initial_state: object = None,
    output_final_state: bool = False,
    **options: Any,
) -> tuple[Scan, Function]:
    """Gated DeltaNet, and Kimi's variant of it. `g` is the logarithm of the state's decay, and
    `beta` is how strongly a row writes to it."""
    _refuse_state(initial_state, output_final_state)

    def run(*operands: torch.Tensor, state: torch.Tensor, **options: Any) -> Any:
        *vectors, g, beta = operands
        return kernel(
            *vectors, g=g, beta=beta, initial_state=state, output_final_state=True, **options
        )

    operands = [Operand(query), Operand(key), Operand(value), Operand(g, -0.05), Operand(beta, 0.5)]
    state_shape = value.shape[2], key.shape[3], value.shape[3]
    scan = Scan(run, operands, options, state_shape, _BLOCK_ROWS)
    return replace(scan, varlen=_takes_varlen(kernel, scan)), lambda outputs: (outputs, None)


def _takes_varlen(kernel: Function, scan: Scan) -> bool:
    """It is tried at its first call, which is the self-check's. No signature would tell, because
    transformers' fallback takes the same keywords, and then drops or refuses them."""
    key = kernel, forms_of(scan)
    if key not in _is_varlen:
        problem = problem_as_varlen(scan)
        _is_varlen[key] = problem is None
        if problem and scan.operands[0].rows.is_cuda and sys.modules.get("fla"):
            warn(
                "flash-linear-attention takes a slower path, on which it compiles again for each "
                f"number of branches. Given cu_seqlens, its kernel {problem}."
            )
    return _is_varlen[key]


def _mamba2(
    kernel: Function,
    values: torch.Tensor,
    dt: torch.Tensor,
    decay_rates: torch.Tensor,
    keys: torch.Tensor,
    queries: torch.Tensor,
    chunk_size: int,
    *,
    dt_bias: torch.Tensor | None = None,
    dt_softplus: bool = False,
    dt_limit: tuple[float, float] = (0.0, math.inf),
    initial_states: object = None,
    return_final_states: bool = False,
    **options: Any,
) -> tuple[Scan, Function]:
    """Mamba-2's scan, whose paper calls these x, Δ, A, B and C. The time step is finished here and
    not in the kernel, whose softplus and lower limit would keep padding's from being 0."""
    _refuse_state(initial_states, return_final_states)
    dt = dt.to(torch.promote_types(dt.dtype, torch.float32))
    dt = dt if dt_bias is None else dt + dt_bias
    dt = (F.softplus(dt) if dt_softplus else dt).clamp(*dt_limit)

    def run(*operands: torch.Tensor, state: torch.Tensor, rates: Any, **options: Any) -> Any:
        values, dt, keys, queries = operands
        arguments = values, dt, rates, keys, queries
        return kernel(*arguments, initial_states=state, return_final_states=True, **options)

    block_rows = min(chunk_size, _BLOCK_ROWS)
    options |= {"rates": decay_rates, "chunk_size": block_rows}
    operands = [Operand(values), Operand(dt, 0.02), Operand(keys), Operand(queries)]
    state_shape = *values.shape[2:], keys.shape[3]
    return Scan(run, operands, options, state_shape, block_rows), lambda outputs: outputs


def _refuse_state(initial: object, wants_final: bool) -> None:
    if initial is not None or wants_final:
        raise NotPackableError("its recurrent layers keep a state of their own")


# Each takes the original and a call's arguments. It returns that call as a `Scan`, and a function
# that turns the scan's outputs into what the original would have returned.
_SCANS: dict[str, Callable[..., tuple[Scan, Function]]] = {
    "torch_chunk_gated_delta_rule": _delta_rule,
    "chunk_kimi_delta_attention": _delta_rule,
    "mamba2_chunk_scan": _mamba2,
}
