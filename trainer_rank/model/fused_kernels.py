"""Finds the libraries whose kernels a model runs in place of transformers' own PyTorch code.

They save other tensors for backward, so a profile's key names them. Those written in Triton also
multiply float32 in TF32.
"""

import inspect
import re
import sys
from collections.abc import Iterator, Sequence

import torch
from torch import nn
from torch.nn.attention import current_flash_attention_impl

from trainer_rank.model import hf_internals
from trainer_rank.model.mixers import Mixers

_LIGER = "liger_kernel"
# The Hub's kernels have names such as `kernels-community/flash-attn3`.
_LATER_FLASH = re.compile(r"(?:flash_attention_|flash-attn)([34])")


def fused_kernels(modules: Sequence[nn.Module], mixers: Mixers, device: torch.device) -> list[str]:
    """Each library's name, with its version if it states one."""
    packages = set()
    if _LIGER in sys.modules and _LIGER in map(_package_of, _replaceable_parts(modules)):
        packages.add(_LIGER)
    if device.type != "cuda":
        return sorted(packages)
    # transformers imports each of these if it is installed, and then uses it on a GPU.
    packages.update(name for name in mixers.packages if sys.modules.get(name))
    versions = {name: getattr(sys.modules[name], "__version__", "") for name in packages}
    found = sorted(f"{name} {version}".rstrip() for name, version in versions.items())
    return [*found, flash] if (flash := current_flash_attention_impl()) else found


def chosen_flash(config: object) -> str | None:
    """PyTorch's name for FlashAttention 3 or 4, if `attn_implementation` asks for one of those."""
    found = _LATER_FLASH.search(hf_internals.attention_implementation(config) or "")
    return None if found is None else f"FA{found[1]}"


def may_read_masked_rows(config: object) -> bool:
    """FlashAttention 3 and 4 read whole tiles of values across the ends of sequences. They give
    those rows a weight of 0, which hides any value but NaN and infinity."""
    return current_flash_attention_impl() is not None or chosen_flash(config) == "FA3"


def _replaceable_parts(modules: Sequence[nn.Module]) -> Iterator[object]:
    """Liger replaces classes, the `forward` of modules, and functions beside those classes."""
    kinds = set(map(type, modules))
    yield from kinds
    yield from (vars(module).get("forward") for module in modules)
    for name in {kind.__module__ for kind in kinds}:
        beside = list(getattr(sys.modules.get(name), "__dict__", {}).values())
        yield from filter(inspect.isfunction, beside)


def _package_of(part: object) -> str:
    return str(getattr(part, "__module__", "")).partition(".")[0]
