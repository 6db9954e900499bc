"""Gives the planner's time model its coefficients, from the model's sizes and its device."""

from typing import TYPE_CHECKING, Any, NamedTuple

from torch import nn

from trainer_rank.model.discovery import configured_size
from trainer_rank.planning.plan import TimeModel
from trainer_rank.utils.modules import instances

if TYPE_CHECKING:
    from trainer_rank.model.causal_lm import CausalLM


class _Device(NamedTuple):
    """Rough figures for a kind of device. Times are in multiply-adds."""

    overhead_rows: int
    layer_launches: int
    moved_byte: int
    ample_work: int | None


_DEVICES = {
    # Offloaded state goes through the page cache. A micro-batch of a few seconds hides its fixed
    # costs, and a larger one only has more activations to page in.
    "cpu": _Device(overhead_rows=16, layer_launches=0, moved_byte=32, ample_work=2**37),
    # From an H100's data sheet: about 2 * 10**14 multiply-adds a second in practice, 3 TB/s from
    # its memory and 50 GB/s from the host's. A layer has about 100 launches, and Python takes about
    # 10 microseconds for each.
    "cuda": _Device(overhead_rows=256, layer_launches=2 * 10**11, moved_byte=4096, ample_work=None),
}
# Under FSDP2 every pass also gathers the weights, over a link that is slower than memory.
_SHARDED_OVERHEAD = 4


def time_model_of(model: "CausalLM") -> TimeModel:
    config, device = model.config, _DEVICES[model.device.type]
    layers, width = _size(config, "num_hidden_layers"), _size(config, "hidden_size")
    heads = _size(config, "num_attention_heads")
    head_size = _size(config, "head_dim", max(1, width // heads))
    key_bytes = _size(config, "num_key_value_heads", heads) * head_size * _value_bytes(model)

    tables = instances(model.modules, nn.Embedding)
    outside = {id(weight) for module in (model.head, *tables) for weight in module.parameters()}
    weights = [weight for weight in model.parameters.values() if id(weight) not in outside]
    row = trained_row = 0
    for weight in weights:
        used = _used_by_a_row(weight, config)
        row += used
        if weight.requires_grad:
            trained_row += used
    return TimeModel(
        layers=layers,
        row=max(1, row),
        trained_row=trained_row,
        pair=2 * layers * heads * head_size,
        head_row=model.vocabulary * width,
        overhead_rows=device.overhead_rows * (_SHARDED_OVERHEAD if model.under_fsdp2 else 1),
        launches=device.layer_launches * layers,
        moved_row=2 * layers * key_bytes * device.moved_byte,
        ample_work=device.ample_work,
        other_experts=sum(map(_values_in, weights)) - row,
    )


def _size(config: Any, name: str, default: int = 1) -> int:
    """Some configurations lack a size, or have one for each layer. A rough time is good enough."""
    return configured_size(config, name) or default


def _value_bytes(model: "CausalLM") -> int:
    return next((weight.element_size() for weight in model.embeddings.parameters()), 2)


def _values_in(weight: nn.Parameter) -> int:
    quantised = getattr(weight, "quant_state", None)  # two values in each byte
    return weight.numel() if quantised is None else int(quantised.shape.numel())


def _used_by_a_row(weight: nn.Parameter, config: Any) -> int:
    """How many of a parameter's values one row is multiplied by."""
    if weight.ndim == 3 and (chosen := _size(config, "num_experts_per_tok", 0)):
        return _values_in(weight) * min(chosen, len(weight)) // len(weight)
    return _values_in(weight)
