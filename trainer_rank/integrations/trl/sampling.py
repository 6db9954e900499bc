"""What the trainers that sample share: TRL's call of `generate` goes to the policy's rank."""

import hashlib
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import Any

import torch

from trainer_rank.integrations.batch import KEYS, with_media_divided
from trainer_rank.integrations.core import explaining_memory_errors
from trainer_rank.integrations.trl.base import TrlTrainer
from trainer_rank.model.media.batches import ByRow
from trainer_rank.sharding.fsdp2_state import is_unit
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils.cleanup import Undo
from trainer_rank.utils.patching import patched, shadow
from trainer_rank.utils.torch_internals import tensors_of


class _Processed:
    """The images of an update, which its rehearsal and its loss both ask for."""

    def __init__(self) -> None:
        self.batches: dict[Hashable, dict[str, Any]] = {}
        self.shares: dict[Hashable, Any] = {}  # one for all the rows that have the same images

    def clear(self) -> None:
        self.batches, self.shares = {}, {}


class SamplingTrainer(TrlTrainer):
    """Goes before a trainer that samples each turn of its completions in `_generate_single_turn`.

    That method runs unchanged, and so pads the prompts and reads the result as it always does. Only
    its call of the model's `generate` is answered, by `TrainerRank.generate`. With vLLM or a
    `rollout_func`, there is no such call.
    """

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        self.__processed = _Processed()
        super().__init__(*args, **kwargs)
        if getattr(self, "use_transformers_continuous_batching", False) and not self.use_vllm:
            self.use_transformers_continuous_batching = False
            self._warn_once(
                "use_transformers_continuous_batching is left off, because its cache would be "
                "outside the memory budget. trainer_rank samples from the same distribution, "
                "computes each prompt once, and drops the rows that have finished."
            )

    def training_step(self, *args: Any, **kwargs: Any) -> torch.Tensor:
        with Undo(self.__processed.clear):
            return super().training_step(*args, **kwargs)

    def _generate_single_turn(self, *args: Any, **kwargs: Any) -> Any:
        model = unwrap(self.model).module
        own_generate = model.generate

        def generate(*arguments: Any, **options: Any) -> Any:
            with patched([shadow(model, "generate", own_generate)]):  # which the rank calls
                self.__any_rank_samples(True)
                return self.__sample(*arguments, **options)

        with patched([shadow(model, "generate", generate)]), self._sharing_images():
            return super()._generate_single_turn(*args, **kwargs)

    def _tool_call_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Under FSDP2, a rank whose conversations have ended joins the turns of the others."""
        result = super()._tool_call_loop(*args, **kwargs)
        while not self.use_vllm and self.__any_rank_samples(False):
            no_rows = torch.empty(0, 1, dtype=torch.long, device=self.args.device)
            self.__sample(no_rows, generation_config=self.generation_config)
        return result

    def _sharing_images(self) -> AbstractContextManager[object]:
        """A block in which TRL processes equal images once, and leaves them on the host.

        It would process them again for each row, and move them all to the device. What it gets in
        their place can be read only by our answers to its calls.
        """
        name = "_get_image_inputs"  # before TRL 1.21 there is none
        if not hasattr(self, name) or self._is_overridden(name):
            return nullcontext()
        return patched([shadow(self, name, partial(self.__image_inputs, getattr(self, name)))])

    def __image_inputs(
        self, process: Callable[..., Any], images: Sequence[Any], input_ids: torch.Tensor
    ) -> dict[str, Any]:
        contents = [tuple(map(_content_of, of_row or ())) for of_row in images]
        known = self.__processed if torch.is_grad_enabled() else _Processed()
        batch = (*contents, input_ids.cpu().numpy().tobytes())
        if batch in known.batches:
            return dict(known.batches[batch])

        def move_tokens(inputs: Mapping[str, Any]) -> dict[str, Any]:
            return {
                key: value.to(input_ids.device) if key in KEYS else value
                for key, value in inputs.items()
            }

        seen: dict[Hashable, int] = {}  # a data set decodes equal images for each row
        firsts = [seen.setdefault(own, row) for row, own in enumerate(contents)]
        distinct = list(seen.values())
        with patched([shadow(self, "_prepare_input", move_tokens)]):
            inputs: dict[str, Any] = process([images[row] for row in distinct], input_ids)
        divided = with_media_divided(inputs | {"input_ids": input_ids[distinct]}, self.model)
        for key, value in divided.items():
            if isinstance(value, ByRow):
                value = value.of_rows(map(distinct.index, firsts))
                pairs = zip(contents, value.shares, strict=True)
                shares = [known.shares.setdefault((key, own), share) for own, share in pairs]
                inputs[key] = ByRow(shares, value.placeholders)
        known.batches[batch] = inputs
        return dict(inputs)

    def _prepared_batches(self, batches: Sequence[Any]) -> Sequence[Mapping[str, Any]]:
        """TRL has cut the scored completions into batches, and takes those in turn. A subclass
        may prepare them in another way."""
        first = self._step % self.args.steps_per_generation
        return (self._buffered_inputs or [])[first : first + len(batches)]

    def _kept_bytes(self) -> int:
        """TRL keeps the scored completions until it has their successors. Its batches are views."""
        tensors = tensors_of(getattr(self, "_buffered_inputs", None))
        storages = [t.untyped_storage() for t in tensors if t.device.type == self.args.device.type]
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def __sample(self, *arguments: Any, **options: Any) -> Any:
        with explaining_memory_errors(), self._step_log.naming("sampling"):
            return self._policy_role().rank.generate(*arguments, **options)

    def __any_rank_samples(self, has_rows: bool) -> bool:
        """Whether a rank that needs this one's forwards has a turn to sample."""
        if not is_unit(unwrap(self.model).module):
            return has_rows
        return bool(self._policy_role().rank.reduce(torch.tensor(int(has_rows))))


def _content_of(image: Any) -> Hashable:
    """A value that only equal images have in common."""
    from PIL.Image import Image

    if not isinstance(image, Image):
        return image if isinstance(image, str) else id(image)
    digest = hashlib.sha256(image.tobytes()).digest()
    # A processor may turn an image as its EXIF data say, and fill what is transparent.
    return image.mode, image.size, digest, repr((image.getpalette(None), image.info))
