"""The user's model, as it is at one call: what it is made of, and its forward up to the head."""

import json
import sys
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.errors import TrainerRankRuntimeSupportError
from trainer_rank.model.adapters import Adapters
from trainer_rank.model.attention_interface import implementation_name, masks_from
from trainer_rank.model.checkpointing import (
    Checkpointing,
    checkpointing_of,
    reentering,
    unheld_embeddings,
)
from trainer_rank.model.mode import Mode
from trainer_rank.sharding.fsdp2 import Sharding, Unsharded
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import (
    accelerates_autocast,
    check_wrappers,
    unsupported,
    unwrap,
)
from trainer_rank.utils.digest import digest
from trainer_rank.utils.patching import Patch, patched, shadow
from trainer_rank.utils.precision import autocast_dtype, matmul_dtype

# Entries of a config that loading, saving and trainers change.
_INCIDENTAL = ("architectures", "dtype", "transformers_version", "use_cache")
_ATTENTION, _EXPERTS = "_attn_implementation_internal", "_experts_implementation_internal"


class CausalLM:
    def __init__(self, module: Any) -> None:
        if not isinstance(module, nn.Module):
            check_wrappers([module])
            raise TypeError(
                f"model must be a Hugging Face causal LM; found {type(module).__name__}"
            )
        self.module, ddp, self.was_compiled = unwrap(module)
        self.modules = list(self.module.modules())
        self._namespaces: list[dict[str, Any]] = [vars(one) for one in self.modules]
        self.name = type(getattr(self.module, "get_base_model", lambda: self.module)()).__name__
        check_wrappers(self.modules)
        self.head: Any = self._find_head()
        self.embeddings = self.module.get_input_embeddings()
        self.sharding = Unsharded()
        if any(map(is_unit, self.modules)):
            if ddp is not None:
                raise unsupported("both DDP and FSDP2")
            self.sharding = Sharding(self.modules, self.head, self.embeddings)
        self.parameters: dict[str, nn.Parameter] = dict(self.module.named_parameters())
        self.config = self.module.config.get_text_config()
        self._mode = Mode(self.modules, self.parameters, self.config)
        self.device = self._find_device()
        self._autocast = accelerates_autocast(self.module)
        self.adapters = Adapters(self.modules)
        self.input_vocabulary: int = getattr(
            self.embeddings, "num_embeddings", self.config.vocab_size
        )
        self.vocabulary = self._find_vocabulary()
        self.max_positions = self._find_max_positions()
        self.rope_length_limit, self.dynamic_ropes = self._find_length_dependence()

    def identity(self) -> dict[str, str]:
        """What a profile has to have been measured on."""
        config = {
            key: value
            for key, value in self.module.config.to_dict().items()
            if not (key.startswith("_") or key.endswith("_token_id") or key in _INCIDENTAL)
        }
        text = json.dumps(config, sort_keys=True, default=str)
        on_cuda = self.device.type == "cuda"
        libraries = ["torch", "transformers", *["peft"] * bool(self.adapters.methods)]
        return {
            "model": f"{self.name} {digest(text)[:12]}",
            "dtype": ", ".join(self._mode.dtypes),
            "device": torch.cuda.get_device_name(self.device) if on_cuda else "cpu",
            **{name: str(sys.modules[name].__version__) for name in libraries},
        }

    def precision(self) -> AbstractContextManager[object]:
        """The autocast that belongs to the model, in force for the head and the probes too."""
        dtype = self._autocast
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    def mode(self) -> str:
        return self._mode.digest(self.numerics())

    def numerics(self) -> tuple[object, ...]:
        """All that the self-check's result depends on."""
        arithmetic = self.device.type, self._mode.dtypes, autocast_dtype(self.device)
        choices = self.config._attn_implementation, self.vocabulary, self.adapters.methods
        return *arithmetic, *choices, *self.sharding.signature

    @property
    def checkpointing(self) -> Checkpointing:
        return checkpointing_of(self.modules)

    @property
    def window(self) -> int | None:
        """The shortest reach of a sliding or chunked layer, where transformers' masks read it."""
        return min(self._windows().values(), default=None)

    def narrowed_window(self, size: int) -> list[Patch]:
        return [shadow(self.config, name, size) for name in self._windows()]

    def snapshot(self, adapter: str, *, packed: bool) -> list[Patch]:
        """The settings of one child, which its recomputations must find in force again."""
        patches = list(self.adapters.patches(adapter))
        for namespace in self._namespaces:
            patches.append((namespace, "training", namespace["training"]))
            if "gradient_checkpointing" in namespace:
                enabled = namespace["gradient_checkpointing"]
                patches.append((namespace, "gradient_checkpointing", enabled))
            config = getattr(namespace.get("config"), "__dict__", {})
            if packed and _ATTENTION in config:
                patches.append((config, _ATTENTION, implementation_name()))
            # On a GPU, "auto" copies an expert for each token when there are few, as in a probe.
            if config.get(_EXPERTS) == "auto":
                patches.append((config, _EXPERTS, "grouped_mm"))
        return patches

    def forward(
        self,
        layout: Layout,
        patches: Sequence[Patch],
        head_output: torch.Tensor | None = None,
    ) -> tuple[torch.Tensor, torch.Tensor]:
        """The head's input as [rows, H], and the logits that the model made of `head_output`.

        This calls the model's own forward, because its backbone alone misses what wrappers add. The
        head's work is skipped: it is handed one row, and answers with `head_output` or zeros.
        Call it inside `sharding.forward()`.
        """
        tokens = torch.from_numpy(layout.tokens).to(self.device)
        # A mask of ones keeps transformers from reading the positions as its own kind of packing.
        arguments = {"input_ids": tokens, "attention_mask": torch.ones_like(tokens)}
        if layout.positions is not None:
            arguments["position_ids"] = torch.from_numpy(layout.positions).to(self.device)[None]
        leaf = self._mode.input_requires_grad
        captured: list[torch.Tensor] = []

        def capture(_: nn.Module, args: tuple[torch.Tensor, ...]) -> torch.Tensor:
            captured.append(args[0])
            return args[0].detach()[(slice(1),) * (args[0].ndim - 1)]

        def skip(row: torch.Tensor) -> torch.Tensor:
            return row.new_zeros(*row.shape[:-1], self.vocabulary, dtype=matmul_dtype(row))

        temporary = [
            shadow(self.head, "forward", skip),
            *reentering(self._namespaces, patches, self.device),
        ]
        if self._autocast is not None:  # its own would cache the weights' casts between children
            temporary.append((vars(self.module), "forward", self.module._original_forward))
        with (
            patched([*patches, *temporary]),
            masks_from(layout),
            self.embeddings.register_forward_hook(unheld_embeddings) if leaf else nullcontext(),
            self.head.register_forward_pre_hook(capture, prepend=True),
            self.head.register_forward_hook(lambda *_: head_output),
        ):
            logits = self.module(**arguments, use_cache=False, return_dict=True).logits
        if len(captured) != 1 or captured[0].shape[:-1] != tokens.shape:
            raise TrainerRankRuntimeSupportError(
                f"{self.name} does not call its output embeddings once, on every position."
            )
        return self.sharding.enter_head(captured.pop().flatten(0, 1)), logits

    def _windows(self) -> dict[str, int]:
        sizes = {
            n: getattr(self.config, n, None) for n in ("sliding_window", "attention_chunk_size")
        }
        return {name: size for name, size in sizes.items() if isinstance(size, int) and size > 0}

    def _find_head(self) -> nn.Module:
        transformers = sys.modules.get("transformers")
        if not transformers or not any(
            isinstance(module, transformers.PreTrainedModel) for module in self.modules[:3]
        ):
            raise TypeError(f"model must be a Hugging Face causal LM; found {self.name}")
        head = self.module.get_output_embeddings()
        if not isinstance(head, nn.Module) or self.module.config.is_encoder_decoder:
            raise TrainerRankRuntimeSupportError(
                f"{self.name} is not a decoder with a vocabulary head. Load it with "
                "AutoModelForCausalLM."
            )
        return head

    def _find_device(self) -> torch.device:
        sharded = any(hasattr(p, "device_mesh") for p in self.parameters.values())
        if sharded and not isinstance(self.sharding, Sharding):
            raise unsupported("tensor parallelism (DTensor weights)")
        devices = {p.device for p in self.parameters.values()}
        if len(devices) != 1 or next(iter(devices)).type not in ("cpu", "cuda"):
            raise TrainerRankRuntimeSupportError(
                f"The model must be on one CPU or CUDA device; found {sorted(map(str, devices))}."
            )
        return devices.pop()

    def _find_vocabulary(self) -> int:
        """The self-check confirms it. A packed 4-bit weight is one column, whatever its rows."""
        weight = getattr(self.head, "weight", None)
        if isinstance(weight, torch.Tensor) and weight.is_floating_point() and weight.shape[-1] > 1:
            return len(weight)
        return int(getattr(self.head, "out_features", self.config.vocab_size))

    def _find_max_positions(self) -> int | None:
        """The configured length is a limit only where a table has that many rows."""
        limit = getattr(self.config, "max_position_embeddings", None)
        token_tables = set(self.embeddings.modules())
        tables = [m for m in self.modules if isinstance(m, nn.Embedding) and m not in token_tables]
        offset = 2  # some tables keep their first rows for padding
        learned = limit and any(0 <= table.num_embeddings - limit <= offset for table in tables)
        buffers = (one for module in self.modules for one in module._buffers.values())
        fixed = any(one is not None and one.ndim == 2 and len(one) == limit for one in buffers)
        return limit if learned or fixed else None

    def _find_length_dependence(self) -> tuple[int | None, list[nn.Module]]:
        """Past what length RoPE follows the longest row, and the modules that remember it."""
        lengths, dynamic = [], []
        for module in self.modules:
            rope: Any = vars(module)
            kinds = rope.get("rope_type", {})
            for layer, kind in kinds.items() if isinstance(kinds, dict) else [(None, kinds)]:
                if kind == "longrope":
                    parameters = rope["config"].rope_parameters
                    parameters = parameters if layer is None else parameters[layer]
                    lengths.append(parameters["original_max_position_embeddings"])
                elif "dynamic" in str(kind):
                    lengths.append(rope["original_max_seq_len"])
                    dynamic.append(module)
        return min(lengths, default=None), dynamic
