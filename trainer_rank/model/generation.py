"""Runs a model's own `generate`, and lets its caller answer the forwards and watch the stopping."""

import copy
import functools
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

import torch

from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.discovery import without_peft
from trainer_rank.utils.device import has_values
from trainer_rank.utils.diverting import Diverted, diverting_calls
from trainer_rank.utils.patching import patched, preserved, shadow
from trainer_rank.utils.rng import RandomState
from trainer_rank.utils.torch_internals import forward_hook_tables

Options = Mapping[str, Any]
# It gets `generate`'s final config and its list of stopping criteria, and may change that list.
OnStart = Callable[[Any, list[Any]], None]
# It gets the rows that the stopping criteria have just found to be done.
OnStep = Callable[[torch.Tensor], None]


def run_generate(
    model: CausalLM,
    options: Options,
    answer: Callable[[Diverted], Any] | None = None,
    on_start: OnStart | None = None,
    on_step: OnStep | None = None,
) -> Any:
    """Returns `model.generate(**options)`, whose calls of the model go to `answer`."""
    module = model.module
    decoder = without_peft(module)  # PEFT's `generate` calls this
    criteria: Any = None

    def watch(generation_config: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal criteria
        criteria = _watched_criteria()(make_criteria(generation_config, *args, **kwargs))
        criteria.on_step = on_step
        if on_start is not None:
            on_start(generation_config, criteria)
        return criteria

    def goes_on(*_args: object, **_kwargs: object) -> bool:
        return not criteria.is_at_max_length

    patches = [shadow(decoder, "_get_stopping_criteria", watch)]
    make_criteria = decoder._get_stopping_criteria
    if not has_values(model.device):  # the flag that ends the loop would always be read as false
        patches.append(shadow(decoder, "_has_unfinished_sequences", goes_on))
    # The `Trainer` makes `generate` one forward of FSDP2's. Here each token is one, as `answer`
    # sees to, so the ranks need not be kept in step by `generate` either.
    generate = type(module).generate.__get__(module) if model.under_fsdp2 else module.generate
    diverted = [] if answer is None else [decoder]
    # PEFT passes `adapter_names` on by hooks, which it does not remove after an error.
    hooks = forward_hook_tables(model.modules) if "adapter_names" in options else ()
    with preserved(hooks), patched(patches), diverting_calls(diverted, answer or Diverted.pass_on):
        return generate(**{**options, "synced_gpus": False})


class _Started(Exception):
    """Ends a `generate` before its first forward."""


def final_config(model: CausalLM, options: Options) -> Any:
    """The generation config that these options come to, with its `max_length` filled in.

    It is None if the model has a decoding loop of its own. Bad options raise `generate`'s errors.
    """
    found = None

    def stop(config: Any, criteria: Any) -> None:
        nonlocal found
        found = config
        if config.num_beams == 1:  # a `MaxLengthCriteria` of the user's replaces the config's
            config.max_length = criteria.max_length
        raise _Started

    def stop_unseen(_: Diverted) -> None:
        raise _Started

    with RandomState(model.device).restored(), suppress(_Started):
        run_generate(model, options, stop_unseen, stop)
    return found


def positions_with(model: CausalLM, options: Options, media: Options) -> torch.Tensor | None:
    """The `position_ids` that `generate` would compute if it were also given these entries of a
    processor's output, none of which is encoded. It is None if it would compute none."""
    decoder, found = without_peft(model.module), None
    compute = decoder._prepare_position_ids_for_generation

    def stop(inputs: torch.Tensor, keywords: Options) -> None:
        nonlocal found
        found = compute(inputs, {**keywords, **media})
        found = found.expand(*found.shape[:-2], *inputs.shape)
        raise _Started

    with patched([shadow(decoder, "_prepare_position_ids_for_generation", stop)]):
        final_config(model, options)
    return found


def result_of_no_rows(model: CausalLM, options: Options) -> Any:
    """What `generate` would return for an empty batch, which it cannot run."""
    from transformers.generation import GenerateDecoderOnlyOutput

    name, sequences = "return_dict_in_generate", options["input_ids"]
    configs = options.get("generation_config"), model.module.generation_config
    settings = (options.get(name), *(getattr(config, name, None) for config in configs))
    as_dict = next((setting for setting in settings if setting is not None), False)
    return GenerateDecoderOnlyOutput(sequences=sequences) if as_dict else sequences


def with_settings(options: Options, **settings: Any) -> dict[str, Any]:
    """`options` with other settings. `generate` wants those in the config, if it is given one."""
    if options.get("generation_config") is None:
        return {**options, **settings}
    config = copy.copy(options["generation_config"])
    vars(config).update(settings)
    others = {name: value for name, value in options.items() if name not in settings}
    return others | {"generation_config": config}


@functools.cache
def _watched_criteria() -> type[list[Any]]:
    from transformers import StoppingCriteriaList

    class WatchedCriteria(StoppingCriteriaList):  # type: ignore[misc]
        on_step: OnStep | None = None
        is_at_max_length = False

        def __call__(self, input_ids: Any, scores: Any, **kwargs: Any) -> Any:
            done = super().__call__(input_ids, scores, **kwargs)
            self.is_at_max_length = input_ids.shape[1] >= (self.max_length or 0)
            if self.on_step is not None:
                self.on_step(done)
            return done

    return WatchedCriteria
