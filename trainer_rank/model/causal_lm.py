"""The user's model as the rest of the library sees it: its parts, and one child's forward."""

import copy
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from itertools import takewhile
from typing import Any

import torch
from torch import nn

from trainer_rank.attention.layout import Layout
from trainer_rank.cost.profile_keys import identity
from trainer_rank.inputs import Unset
from trainer_rank.model import discovery, hf_internals
from trainer_rank.model.adapters import Adapters
from trainer_rank.model.checkpointing import (
    checkpointing_layers,
    recomputing_under,
    release_embedding_leaf,
    require_a_gradient,
)
from trainer_rank.model.compiled import CompiledLayers
from trainer_rank.model.draws import dropout_off
from trainer_rank.model.forward import forward_to_head
from trainer_rank.model.fused_kernels import chosen_flash, fused_kernels
from trainer_rank.model.layers import (
    WRAPPERS_CHECKPOINT,
    Checkpointing,
    Recompute,
    SwitchableLayers,
    checkpoint_wrappers,
    checkpointing_of,
    flagged_modules,
    may_be_reentrant,
)
from trainer_rank.model.logit_transform import LogitTransforms, Pooling, RampResponse
from trainer_rank.model.media.front_end import FrontEnd, placeholder_ids
from trainer_rank.model.mixers import Mixers
from trainer_rank.model.mode import Mode
from trainer_rank.model.neftune import present_noise
from trainer_rank.model.patches import child_patches, window_sizes, with_window_size
from trainer_rank.model.routers import Router, RouterRecorder, find_routers
from trainer_rank.model.speed import time_model_of
from trainer_rank.model.tallies import Tallies
from trainer_rank.planning.plan import TimeModel
from trainer_rank.sharding.base import Sharding
from trainer_rank.sharding.fsdp2 import FSDP2Sharding
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import accelerates_autocast, check_wrappers, unsupported, unwrap
from trainer_rank.utils.keys import digest
from trainer_rank.utils.modules import by_class, having, parts_of
from trainer_rank.utils.patching import Patch, last_hook
from trainer_rank.utils.precision import autocast_dtype
from trainer_rank.utils.torch_internals import forward_before_accelerate

_CHECKPOINTS = "gradient_checkpointing"


class CausalLM:
    """A view of a Hugging Face causal LM, with or without PEFT, DDP or FSDP2 around it.

    It may also be a classification model on a causal backbone. Its `head` is then the layer that
    gives the scores, and its `vocabulary` the number of labels.

    Every call makes a new one, because the user may change the model between calls. Making one
    runs nothing: it finds the model's parts, and refuses a set-up that cannot work.

    To run a child, take a `snapshot` of the patches that it needs and pass them to `forward`.

    Three keys say when a measurement of the model still holds. A profile's file belongs to one
    `identity`, a self-check to one `numerics` and set of hooks, and a probe to one `mode`.
    """

    def __init__(self, module: object, recompute: Recompute = "auto") -> None:
        if not isinstance(module, nn.Module):
            check_wrappers([module])
            raise TypeError(
                f"model must be a Hugging Face causal LM; found {type(module).__name__}"
            )
        self.module, ddp = unwrap(module)
        self.modules, self.parameters = parts_of(self.module)
        self.name = discovery.name_of(self.module)
        check_wrappers(self.modules)
        discovery.check_modules(self.module, self.modules)
        head, self.is_classifier = discovery.find_head(self.module, self.modules)
        self.head: Any = head
        self.embeddings = discovery.find_embeddings(self.module)
        wrappers = takewhile(lambda outer: outer is not self.module, module.modules())
        compiled_in = partial(CompiledLayers, [*wrappers, *self.modules], [self.embeddings, head])
        self.compiled = compiled_in()
        self.mixers = Mixers(self.modules, self.compiled.uncompiled)
        self._compiled_if_packed = self.compiled
        if self.compiled and self.mixers:  # a mixer follows a tree only uncompiled
            self._compiled_if_packed = compiled_in(self.mixers.modules)
        self.under_fsdp2 = bool(by_class(self.modules, is_unit))
        self.sharding = Sharding()
        if self.under_fsdp2:
            if ddp is not None:
                raise unsupported("both DDP and FSDP2")
            self.sharding = FSDP2Sharding(self.modules, self.head, self.embeddings)
            self.parameters = parts_of(self.module)[1]  # which that may have resharded
        self.config = self.module.config.get_text_config()
        self.device = discovery.find_device(
            self.module, self.parameters, under_fsdp2=self.under_fsdp2
        )
        self.adapters = Adapters(self.modules)
        self.input_vocabulary: int = getattr(
            self.embeddings, "num_embeddings", self.config.vocab_size
        )
        self.vocabulary = discovery.find_vocabulary(self.head, self.config)
        self.max_positions = discovery.find_max_positions(
            self.modules, self.embeddings, self.config
        )
        self.rope_length_limit, self.dynamic_ropes = discovery.find_length_dependence(self.modules)
        self.recompute = recompute
        self.layers = SwitchableLayers(self.modules if recompute == "auto" else (), self.config)
        self._mode = Mode(self.modules, self.parameters, self.config)
        self._autocast = accelerates_autocast(self.module)
        self.position_tables = discovery.find_position_tables(self.modules)
        self.trains_its_input = False

    @cached_property
    def routers(self) -> list[Router]:
        """Those of a mixture of experts. Any other model has none."""
        return list(find_routers(self.module))

    @cached_property
    def placeholder_ids(self) -> dict[str, int]:
        """The token that stands for each kind of media. A text model has none."""
        return placeholder_ids(self.module.config)

    @cached_property
    def front_end(self) -> FrontEnd:
        """The parts of a multimodal model. It raises for one whose parts cannot be told apart."""
        return FrontEnd(self.modules, self.head, self.embeddings, self.name)

    @cached_property
    def time(self) -> TimeModel:
        return time_model_of(self)

    @cached_property
    def fused_kernels(self) -> list[str]:
        return fused_kernels(self.modules, self.mixers, self.device)

    def uncompiled(self) -> "CausalLM":
        """A view in which children and probes run the compiled layers uncompiled."""
        view = copy.copy(self)
        view.compiled = view._compiled_if_packed = self.compiled.switched_off()
        return view

    def with_trained_input(self) -> "CausalLM":
        """A view in which backward goes down to the embeddings' output, as it must to reach trained
        encoders. Text then takes the same memory and the same collectives as media do."""
        view = copy.copy(self)
        view.trains_its_input = True
        return view

    def whole_encoders(self) -> AbstractContextManager[None]:
        """A block in which this rank may encode any media. Under FSDP2, all ranks must enter it."""
        return self.sharding.whole(self.front_end.parts)

    def router_recorder(self) -> RouterRecorder:
        """A recorder for one `forward`."""
        return RouterRecorder(self.routers, self.modules if self.routers else (), self.name)

    def logit_transforms(self) -> LogitTransforms:
        """What reads each forward's response, for the transform of the head's output."""
        return (Pooling if self.is_classifier else LogitTransforms)(self.name, self.vocabulary)

    def identity(self) -> dict[str, str]:
        """What a profile must have been measured on: model, types, device and library versions."""
        uses_peft = bool(self.adapters.methods)
        return identity(self.name, self.module.config, self._mode.dtypes, self.device, uses_peft)

    def numerics(self) -> tuple[object, ...]:
        """The settings that the self-check's result depends on. Profiles store their digest."""
        return (
            self.device.type,
            self._mode.dtypes,
            autocast_dtype(self.device),
            hf_internals.attention_implementation(self.config),
            self.vocabulary,
            self.adapters.methods,
            *self.sharding.signature,
        )

    def train_modes(self) -> bytes:
        """Whether each module is in train mode."""
        return bytes(map(bool, self._mode.train_modes()))

    def mode(self) -> str:
        """A digest of every setting that changes how much memory a forward and backward take."""
        mode = self._mode.digest(self.numerics())
        if self.trains_its_input:
            mode = digest((mode, "trained input"))
        return digest((mode, self.compiled.settings(self.modules))) if self.compiled else mode

    def precision(self) -> AbstractContextManager[object]:
        """Applies accelerate's mixed precision, if the model has it, to the head and probes too."""
        dtype = self._autocast
        return nullcontext() if dtype is None else torch.autocast(self.device.type, dtype)

    @property
    def checkpointing(self) -> Checkpointing:
        """That of the model's own, which is out of force where we choose the layers."""
        return Checkpointing.OURS if self.layers.now() else checkpointing_of(self.modules)

    @property
    def may_checkpoint_reentrantly(self) -> bool:
        return not self.layers.now() and may_be_reentrant(self._with_checkpoints())

    def checkpointed_modules(self) -> list[nn.Module]:
        """Those that the model's own checkpointing may run again in backward."""
        wrappers = checkpoint_wrappers(self.modules)
        wrapped = [part for wrapper in wrappers for part in wrapper.children()]
        return wrapped + flagged_modules(self.modules)

    def _with_checkpoints(self) -> list[dict[str, Any]]:
        """The namespaces of the modules that have a checkpoint's function or flag."""
        names = hf_internals.CHECKPOINT_FUNCTION, WRAPPERS_CHECKPOINT, _CHECKPOINTS
        found = dict.fromkeys(module for name in names for module in having(self.modules, name))
        return list(map(vars, found))

    @property
    def window(self) -> int | None:
        """The smallest window size of a sliding or chunked attention layer, if there is one."""
        return min(window_sizes(self.config).values(), default=None)

    def narrowed_window(self, size: int) -> list[Patch]:
        """Patches that shrink every attention window, so that a short sample reaches its edge."""
        return with_window_size(self.config, size)

    def snapshot(
        self, adapter: str, *, packed: bool, compiled: bool = True, recomputed_layers: int = 0
    ) -> list[Patch]:
        """The patches for one child: its adapter, its attention, and the present train mode.

        Whatever recomputes part of that child in backward must apply the same patches again. The
        `recomputed_layers` are the first ones, whose activations would be held the longest.
        """
        patches = child_patches(self.modules, packed=packed)
        patches += present_noise(self.embeddings)
        we_choose_layers = bool(self.layers.now())
        if we_choose_layers:
            patches += [(layer, _CHECKPOINTS, False) for layer in self.layers.flagged()]
        layers = self._compiled_if_packed if packed else self.compiled
        regions = layers.patches(own_checkpointing=not we_choose_layers)
        patches += regions if compiled else self.compiled.uncompiled
        patches = [*self.adapters.patches(adapter), *patches]
        if recomputed_layers:
            chosen = self.layers.now()[:recomputed_layers]
            assert len(chosen) == recomputed_layers
            patches += checkpointing_layers(chosen, patches, self.device)
        return patches

    def repeatable(self, *, packed: bool) -> list[Patch]:
        """The patches for a check's forward: the active adapter, uncompiled and without dropout."""
        patches = self.snapshot(self.adapters.label(Unset), packed=packed, compiled=False)
        return patches + self.without_checkpointing() + dropout_off(self.modules)

    def without_checkpointing(self) -> list[Patch]:
        return [(vars(module), _CHECKPOINTS, False) for module in flagged_modules(self.modules)]

    def forward(
        self,
        layout: Layout,
        patches: Sequence[Patch],
        recorder: RouterRecorder | None = None,
        tallies: Tallies | None = None,
    ) -> tuple[torch.Tensor, RampResponse]:
        """The head's input as [rows, H], and what the model would have done to the head's output.

        Call it inside `sharding.forward()`. A `recorder` is left holding the routers' logits.
        A layer that is recomputed leaves the `tallies` as they are.
        """
        patches = [*patches, *self.mixers.patches(layout, self.device)]
        if recorder:
            patches += recorder.hooks
        checkpoints: list[Patch] = []
        namespaces = self._with_checkpoints()
        for space, name, checkpoint in recomputing_under(patches, namespaces, self.device):
            if tallies:
                checkpoint = partial(tallies.checkpoint, checkpoint)
            if recorder:
                checkpoint = partial(recorder.checkpoint, checkpoint)
            checkpoints.append((space, name, checkpoint))
        patches = patches + checkpoints  # a new list, since the checkpoints keep the old one
        if self._autocast is not None:
            # accelerate's own autocast would cache the weights' casts from one child to the next.
            patches.append((vars(self.module), "forward", forward_before_accelerate(self.module)))
        if self._mode.input_requires_grad:
            patches.append(last_hook(self.embeddings, release_embedding_leaf))
        if self.trains_its_input:
            patches.append(last_hook(self.embeddings, require_a_gradient))
        layout = replace(layout, flash=chosen_flash(self.config))
        hidden, response = forward_to_head(self, layout, patches)
        return self.sharding.enter_head(hidden), response
