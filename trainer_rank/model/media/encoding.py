"""Records what a model's encoders answer for some media, so that they need not run again.

The front end runs once, while an `Interceptor` follows its tensors outside the encoders:

- A call of an encoder is recorded only if none of its arguments comes from the tokens. Its answer
  then holds for every request with these media.
- Of an answer, only the tensors that the front end goes on to read are kept. A tower may also
  return the output of each of its layers.
- An entry of the media that only the encoders read never goes to the device again.
"""

import inspect
from collections import Counter
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial, wraps
from typing import Any, NamedTuple, Self

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from trainer_rank.media import is_per_token
from trainer_rank.model.media.front_end import (
    FrontEnd,
    Keywords,
    content_arguments,
    token_arguments,
)
from trainer_rank.requests import Media
from trainer_rank.utils.diverting import answering_calls
from trainer_rank.utils.patching import Args, Function, Interceptor, Kwargs, Patch, shadow
from trainer_rank.utils.torch_internals import map_leaves, tensors_of

# Makes one call of a tower. It is given the tower, the function that calls it, and the arguments.
RunTower = Callable[[nn.Module, Function, Args, Kwargs], Any]
# An encoder or a method, and how often the front end had called it before.
_Call = tuple[object, int]

_READS_ONLY_A_SIZE = frozenset({"size", "dim", "numel", "__len__"})


class _Answer(NamedTuple):
    """What a call returned. A model may also set attributes on a `ModelOutput` that are none of its
    fields, which a walk through its values would miss."""

    value: Any
    attributes: dict[str, Any]

    @classmethod
    def of(cls, value: Any) -> Self:
        space = getattr(value, "__dict__", {}) if isinstance(value, Mapping) else {}
        return cls(value, {name: own for name, own in space.items() if name not in value})

    def copy(self) -> Any:
        """One that the caller may change."""
        value, attributes = map_leaves(lambda leaf: leaf, self)
        for name, own in attributes.items():
            setattr(value, name, own)
        return value


@dataclass(frozen=True, eq=False)
class Encoding:
    """The encoders' answers for one content, under one adapter and gradient mode."""

    answers: Mapping[_Call, _Answer]
    features: Sequence[torch.Tensor]  # the tensors in them that the front end reads
    read_outside: frozenset[str]  # the entries of the media that it reads itself

    @property
    def nbytes(self) -> int:
        storages = (tensor.untyped_storage() for tensor in self.features)
        return sum({storage.data_ptr(): storage.nbytes() for storage in storages}.values())

    def with_features(self, change: Callable[[torch.Tensor], torch.Tensor]) -> Self:
        """A copy in which `change` has replaced each floating-point feature."""
        new = {id(old): change(old) if old.is_floating_point() else old for old in self.features}
        answers = {
            call: map_leaves(lambda leaf: new.get(id(leaf), leaf), answer)
            for call, answer in self.answers.items()
        }
        return replace(self, answers=answers, features=list(new.values()))

    def arguments(self, media: Media, device: torch.device) -> Keywords:
        """All the arguments of a request's own forward, to be passed under `patches`."""
        return token_arguments(media, device) | content_arguments(media, device, self.read_outside)

    def patches(self, front_end: FrontEnd) -> list[Patch]:
        """Patches under which one forward gets these answers, and its encoders do not run."""
        counts = Counter[object]()

        def answer(encoder: object, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
            call = encoder, counts[encoder]
            counts[encoder] += 1
            if call not in self.answers:
                return usual(*args, **kwargs)
            return self.answers[call].copy()

        return _answering(front_end, answer, None)


def encode(
    front_end: FrontEnd, media: Media, device: torch.device, run_tower: RunTower
) -> tuple[Encoding, Keywords]:
    """Runs the encoders and the front end of one request, with the model patched as it is. Returns
    the encoding, and the keywords for the language model."""
    tokens = token_arguments(media, device)
    content = content_arguments(media, device, media.content.values)
    with _Recorder(front_end, tokens) as recorder:
        patches = _answering(front_end, recorder.answer, run_tower)
        keywords = front_end.run(tokens | content, patches, in_a_call=False)
    recorder.note_reads(keywords)
    features = [leaf for leaf in tensors_of(recorder.answers) if leaf in recorder.read]
    read = (
        name for name, value in content.items() if any(map(recorder.was_read, tensors_of(value)))
    )
    answers = {call: map_leaves(recorder.kept, found) for call, found in recorder.answers.items()}
    return Encoding(answers, features, frozenset(read)), keywords


class _Recorder(Interceptor):
    def __init__(self, front_end: FrontEnd, tokens: Keywords) -> None:
        super().__init__()
        self.answers: dict[_Call, _Answer] = {}
        self.read = WeakIdKeyDictionary()
        self._from_tokens = WeakIdKeyDictionary(dict.fromkeys(tokens.values()))
        self._front_end, self._counts, self._is_inside = front_end, Counter[object](), False

    def call(self, func: Function, args: Args, kwargs: Kwargs) -> Any:
        result = func(*args, **kwargs)
        name = getattr(func, "__name__", "")
        if name not in _READS_ONLY_A_SIZE and not isinstance(result, torch.Size | torch.dtype):
            self.note_reads((args, kwargs))
            if self._has_tokens((args, kwargs)):
                self._from_tokens.update(dict.fromkeys(tensors_of(result)))
        return result

    def answer(self, encoder: object, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        if self._is_inside:
            return usual(*args, **kwargs)
        call = encoder, self._counts[encoder]
        self._counts[encoder] += 1
        # Some front ends hand the token types on in `**kwargs`, to an encoder that ignores them.
        named = _parameters_of(encoder)
        kwargs = {name: x for name, x in kwargs.items() if name in named or not is_per_token(name)}
        if self._has_tokens((args, kwargs)):
            if encoder in self._front_end.towers:
                raise self._front_end.refusal("its encoder reads the tokens too")
            return usual(*args, **kwargs)
        self._is_inside = True
        self.__exit__(None, None, None)  # an interceptor would slow the encoder, or recompile it
        try:
            self.answers[call] = _Answer.of(usual(*args, **kwargs))
        finally:
            self.__enter__()
            self._is_inside = False
        return self.answers[call].copy()

    def note_reads(self, nested: object) -> None:
        self.read.update(dict.fromkeys(tensors_of(nested)))

    def was_read(self, tensor: torch.Tensor) -> bool:
        return tensor in self.read

    def kept(self, leaf: object) -> object:
        """In place of a tensor that was not read, one of its shape that takes no memory."""
        if not isinstance(leaf, torch.Tensor) or leaf in self.read:
            return leaf
        return torch.empty_like(leaf, device="meta")

    def _has_tokens(self, nested: object) -> bool:
        return any(tensor in self._from_tokens for tensor in tensors_of(nested))


def _answering(front_end: FrontEnd, answer: Function, run_tower: RunTower | None) -> list[Patch]:
    """Patches that give each call of an encoder or a method to `answer`, as its first arguments.
    A real call of a tower then goes to `run_tower`."""

    def call(module: nn.Module, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
        if run_tower is not None and module in front_end.towers:
            usual = partial(_through, run_tower, module, usual)
        return answer(module, usual, *args, **kwargs)

    patches: list[Patch] = []
    for owner, name in front_end.methods:  # `generate` reads their signatures
        method = getattr(owner, name)
        patches.append(shadow(owner, name, wraps(method)(partial(answer, (owner, name), method))))
    for module in dict.fromkeys([*front_end.encoders, *front_end.towers]):
        patches += answering_calls(module, partial(call, module))
    return patches


def _parameters_of(encoder: Any) -> Collection[str]:
    owner, name = encoder if isinstance(encoder, tuple) else (encoder, "forward")
    return inspect.signature(getattr(type(owner), name)).parameters


def _through(run: RunTower, tower: nn.Module, usual: Function, /, *args: Any, **kwargs: Any) -> Any:
    return run(tower, usual, args, kwargs)
