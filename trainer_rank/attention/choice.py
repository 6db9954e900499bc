"""Chooses the fastest back end that is right for a layer's tensors."""

import functools

from trainer_rank.attention.backend import Backend
from trainer_rank.attention.call import KernelName
from trainer_rank.attention.check import Case, problem_with
from trainer_rank.attention.tiled.backend import TiledBackend
from trainer_rank.attention.varlen.backend import VarlenBackend
from trainer_rank.attention.varlen.efficient import EfficientKernel
from trainer_rank.attention.varlen.flash import Flash3Kernel, FlashKernel
from trainer_rank.utils.messages import WarnOnce

BACKENDS: dict[KernelName, Backend] = {
    "flash": VarlenBackend(FlashKernel),
    "flash3": VarlenBackend(Flash3Kernel),
    "efficient": VarlenBackend(EfficientKernel),
    "cpu": TiledBackend(fused=True),
    "plain": TiledBackend(fused=False),
}

_warn_once = WarnOnce()


@functools.cache
def backend_for(case: Case) -> Backend:
    """The first of the fused back ends that passes its check, or else plain tiles.

    Passing over one that should have served the case gives a warning. So do plain tiles on a GPU,
    where each of their many small kernels costs more to launch than to run.
    """
    chosen, problems = BACKENDS["plain"], []
    for name in _candidates(case):
        if problem := problem_with(BACKENDS[name], case):
            problems.append(f"PyTorch's {name} kernel {problem}")
        else:
            chosen = BACKENDS[name]
            break
    if case.device.type == "cuda" and case.softcap:
        problems.append("PyTorch's fused kernels have no softcap")
    if chosen.name == "flash" and not case.active_flash and case.chosen_flash == "FA4":
        problems.append(
            "FlashAttention 4 runs only once you have called "
            'torch.nn.attention.activate_flash_attention_impl("FA4")'
        )
    if problems:
        path = "plain tiles" if chosen.name == "plain" else f"the {chosen.name} kernel"
        _warn_once(
            f"Attention in {case.dtype} on {case.device} takes a slower path, {path}: "
            f"{'; '.join(problems)}."
        )
    return chosen


def _candidates(case: Case) -> list[KernelName]:
    if case.softcap:
        return []
    if case.device.type != "cuda":
        return [] if case.dropout or case.width != case.value_width else ["cpu"]
    if case.dtype.itemsize != 2 or max(case.width, case.value_width) > FlashKernel.MAX_WIDTH:
        return ["efficient"]
    if case.active_flash == "FA3":  # which has taken the place of FlashAttention 2
        return ["flash3", "efficient"]
    if case.chosen_flash == "FA3" and not case.active_flash:
        return ["flash3", "flash", "efficient"]
    return ["flash", "efficient"]
