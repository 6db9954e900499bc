"""The arguments of one `generate`, as rows that can be sampled apart and put together again."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial
from typing import Any

import numpy as np
import torch

from trainer_rank import reading
from trainer_rank.media import MediaReader
from trainer_rank.model.causal_lm import CausalLM
from trainer_rank.model.generation import Options, final_config, positions_with, with_settings
from trainer_rank.model.media.batches import ByRow, media_names, split_by_rows
from trainer_rank.requests import Ints, Media, OutputSpec, Request
from trainer_rank.utils.device import has_values, upload
from trainer_rank.utils.torch_internals import map_leaves, tensors_of

TOKEN_TYPES = ("token_type_ids", "mm_token_type_ids")
# The inputs with a value for each token. Their last two axes are the rows and the columns.
PER_TOKEN = ("input_ids", "attention_mask", "position_ids", *TOKEN_TYPES)
_LISTS = ("logits_processor", "stopping_criteria")
_CALLBACKS = (*_LISTS, "prefix_allowed_tokens_fn", "streamer")
_OTHER_OPTIONS = ("generation_config", "tokenizer", "synced_gpus", "adapter_names")
_KINDS_OF_ENTRY = (torch.Tensor, list, tuple, ByRow)
_BY_ROW = ("PrefixConstrained", "Encoder")  # the logits processors that have a value for each row
_STATE_BYTES = 2**16  # a processor's larger tensors are taken for tables that it only reads
_DECODING_MODES = ("greedy_search", "sample", "beam_search", "beam_sample")
# With these, `generate` calls the model in other ways, or keeps what the model returns.
_SETTINGS_NOT_FOLLOWED = ("token_healing", "output_attentions", "output_hidden_states")


class Prompts:
    """One call's rows, in the order of its result. A *row* is one sequence to be sampled, so
    `num_return_sequences` multiplies them. In beam search, a row is all the beams of one input.

    Attributes:
        why_not_planned: What the call has that we cannot plan for, if anything. It then runs as it
            is, and has none of the attributes below.
        media_fault: Why the media cannot be divided among the rows, if that is the reason.
        config: The generation config that the options come to.
        numbers: For each row, the number of its prompt. Equal prompts have one number.
        padding: For each row, the columns of padding before its prompt that a wave may leave out.
        media: For each input, its images, video or audio, or None.
    """

    def __init__(self, model: CausalLM, given: Options, *, share_prompts: bool) -> None:
        _check_call(model, given["input_ids"])
        self.given = {name: value for name, value in given.items() if value is not None}
        self._inputs = {name: self.given[name] for name in PER_TOKEN if name in self.given}
        self._entries = _media_among(model, self.given)
        apart = {*PER_TOKEN, *self._entries}
        self._options = {name: value for name, value in given.items() if name not in apart}
        self.media_fault: str | None = None
        self._sources = np.arange(len(given["input_ids"]))  # each row's place in the inputs
        self.width = given["input_ids"].shape[1]
        self.why_not_planned = self._unknown_option(model)
        if self.why_not_planned is not None or not self.count:
            return
        on_host = _read_inputs(model, self._inputs, bool(self._entries))
        self.config = final_config(model, self._of_rows(self._sources[:1]) | {"streamer": None})
        self.why_not_planned = _unknown_setting(self.config)
        if self.why_not_planned is not None:
            return
        try:
            self.media = _read_media(model, self._entries, on_host)
        except (TypeError, ValueError) as error:
            self.media_fault = str(error)
            self.why_not_planned = f"media that it cannot divide among the rows ({error})"
            return
        contents = [b"" if media is None else media.content.digest for media in self.media]

        if self.config.prefill_chunk_size is not None:  # the waves choose their own chunks
            self._options = with_settings(self._options, prefill_chunk_size=None)
        if self.config.num_beams == 1 and self.config.num_return_sequences > 1:
            self._sources = self._sources.repeat(self.config.num_return_sequences)
            self._options = with_settings(self._options, num_return_sequences=1)
        self.numbers, self.padding = self._sources, np.zeros_like(self._sources)
        if has_values(given["input_ids"].device):
            self.numbers = _numbers_of_equal_rows(on_host, contents)[self._sources]
            # A cache that is returned must have the padding, as the sequences do.
            if "attention_mask" in on_host and not self.config.return_dict_in_generate:
                self.padding = on_host["attention_mask"].argmax(axis=1)[self._sources]
        if not share_prompts:
            self.numbers = np.arange(self.count)
        functions = [function for name in _LISTS for function in self.given.get(name, ())]
        self._first_states = [
            (function, _copied(vars(function)))
            for function in functions
            if hasattr(function, "__dict__") and not isinstance(function, torch.nn.Module)
        ]
        self._has_run = False

    @property
    def count(self) -> int:
        return len(self._sources)

    @property
    def has_media(self) -> bool:
        return bool(self._entries)

    @property
    def allows_forking(self) -> bool:
        """Whether the call has the ordinary cache, and one adapter for all its rows."""
        has_dynamic_cache = self.config.cache_implementation in (None, "dynamic")
        return has_dynamic_cache and self.config.use_cache and "adapter_names" not in self.given

    @property
    def rows_can_end(self) -> bool:
        """Whether a row may end before the others, and then gets only padding."""
        return self.config.eos_token_id is not None and self.config.num_beams == 1

    @property
    def users_processors(self) -> bool:
        return any(map(_may_know_rows, self.given.get("logits_processor", ())))

    def requests(self, adapter: str) -> dict[int, Request]:
        """The prompts that have media, by their number. Each one's item is its input's place."""
        numbers, rows = np.unique(self.numbers, return_index=True)
        return {
            number: Request(item, (), own.tokens, OutputSpec(len(own.tokens)), adapter, False, own)
            for number, item in zip(numbers.tolist(), self._sources[rows].tolist(), strict=True)
            if (own := self.media[item]) is not None
        }

    def add_positions(self, model: CausalLM) -> None:
        """Positions may depend on the media, as Qwen's do on each image's grid. So they are found
        once for the whole batch, and each wave is given its rows of them."""
        options = self._options | self._inputs | {"streamer": None}
        entries = {
            name: _in_a_batch(entry, self.given["input_ids"].device)
            for name, entry in self._entries.items()
            if not _is_a_signal(entry)
        }
        if (positions := positions_with(model, options, entries)) is not None:
            self._inputs["position_ids"] = positions

    def media_for_one_call(self, device: torch.device) -> dict[str, Any]:
        """The media of all the inputs, for a call that is not planned."""
        return {name: _in_a_batch(entry, device) for name, entry in self._entries.items()}

    def options(self, rows: Ints) -> dict[str, Any]:
        """The arguments of the `generate` that samples these rows, which are in ascending order.

        Each `generate` goes through the steps from the first, so the user's processors and criteria
        get back the attributes that they had when the call began.
        """
        options = self._of_rows(rows)
        if self._has_run:
            for function, state in self._first_states:
                vars(function).update(_copied(state))
                for name in vars(function).keys() - state.keys():
                    delattr(function, name)
        self._has_run = True
        if len(rows) == self.count:
            return options
        # The user's functions may know a row by its place, so they always see the whole batch.
        for name in _LISTS:
            if name in self.given:
                options[name] = [
                    _AmongAllRows(function, rows, self.count)
                    if _may_know_rows(function)
                    else function
                    for function in self.given[name]
                ]
        if "prefix_allowed_tokens_fn" in self.given:
            allowed = self.given["prefix_allowed_tokens_fn"]
            options["prefix_allowed_tokens_fn"] = lambda row, ids: allowed(int(rows[row]), ids)
        return options

    def joined(self, parts: Sequence[tuple[Ints, Any]]) -> Any:
        """What one `generate` of all the rows returns, given each wave's rows and its result.

        It takes the scores out of those results step by step, so that they never exist twice.
        """
        if len(parts) == 1:
            return parts[0][1]
        waves, results = zip(*parts, strict=True)
        join = partial(_join, waves, self.count)
        pad_id = _pad_id(self.config)
        if isinstance(results[0], torch.Tensor):
            return join(results, pad_id)

        fields: dict[str, Any] = {}
        for name in list(results[0]):
            values = [result[name] for result in results]
            if name == "beam_indices":
                values = list(map(self._beams_among_all, waves, values))
            if isinstance(values[0], torch.Tensor):
                fields[name] = join(values, {"sequences": pad_id, "beam_indices": -1}.get(name, 0))
                continue
            values = [list(steps) for steps in values]
            for result in results:
                result[name] = ()
            fields[name] = tuple(map(join, _step_by_step(values)))
        return type(results[0])(**fields)

    def _beams_among_all(self, rows: Ints, indices: torch.Tensor) -> torch.Tensor:
        places = _places(rows, self.config.num_beams, indices.device).to(indices.dtype)
        return torch.where(indices < 0, indices, places[indices])

    def _of_rows(self, rows: Ints) -> dict[str, Any]:
        sources = self._sources[rows]
        options = dict(self._options)
        for name, values in self._inputs.items():
            options[name] = values.index_select(-2, upload(sources, values.device))
        if "adapter_names" in self.given:
            options["adapter_names"] = [self.given["adapter_names"][row] for row in sources]
        return options

    def _unknown_option(self, model: CausalLM) -> str | None:
        known = {*PER_TOKEN, *_CALLBACKS, *_OTHER_OPTIONS, *vars(model.module.generation_config)}
        known.update(self._entries)
        if self.given.get("cache_implementation") == "paged":
            return "cache_implementation='paged'"
        return next((name for name in self.given if name not in known), None)


def _media_among(model: CausalLM, given: Options) -> dict[str, Any]:
    """The entries of a processor's output, but for those with a value for each token."""
    names = [name for name, value in given.items() if isinstance(value, _KINDS_OF_ENTRY)]
    return {name: given[name] for name in media_names(model.module, names)}


def _in_a_batch(entry: Any, device: torch.device) -> Any:
    """An entry of the media as the model takes it."""
    whole = entry.joined() if isinstance(entry, ByRow) else entry
    return map_leaves(lambda leaf: leaf.to(device) if torch.is_tensor(leaf) else leaf, whole)


def _is_a_signal(entry: Any) -> bool:
    """Whether it holds pixels, sound or a mask of pixels, and no short table such as of sizes."""
    tensors = tensors_of(entry.shares if isinstance(entry, ByRow) else entry)
    return any(tensor.ndim > (1 if tensor.is_floating_point() else 2) for tensor in tensors)


def _check_call(model: CausalLM, input_ids: object) -> None:
    if model.is_classifier or not hasattr(model.module, "generate"):
        raise ValueError(f"generate() needs a model that can generate, and {model.name} cannot.")
    if not isinstance(input_ids, torch.Tensor) or input_ids.dtype not in (torch.int, torch.long):
        found = getattr(input_ids, "dtype", type(input_ids).__name__)
        raise TypeError(f"input_ids must be a tensor of int64 or int32; found {found}")
    if input_ids.ndim != 2 or (len(input_ids) and not input_ids.shape[1]):
        raise ValueError(
            f"input_ids must have shape [B, T], with at least one token; found "
            f"{list(input_ids.shape)}"
        )


def _read_inputs(model: CausalLM, inputs: Mapping[str, Any], has_media: bool) -> dict[str, Ints]:
    """Checks the inputs that have a value for each token, and copies them to the host as rows."""
    shape, on_host = inputs["input_ids"].shape, {}
    for name, values in inputs.items():
        if not isinstance(values, torch.Tensor):
            raise TypeError(f"{name} must be a tensor; found {type(values).__name__}")
        if values.shape[-2:] != shape:
            raise ValueError(
                f"{name} must have shape {list(shape)}, as input_ids has; found "
                f"{list(values.shape)}"
            )
        on_host[name] = values.detach().cpu().movedim(-2, 0).flatten(1).long().numpy().copy()
    text = on_host["input_ids"]
    if has_media:  # a placeholder's id may lie beyond the embeddings
        text = np.where(np.isin(text, list(model.placeholder_ids.values())), 0, text)
    reading.check_range("input_ids", text, model.input_vocabulary)
    return on_host


def _read_media(
    model: CausalLM, entries: Options, on_host: Mapping[str, Ints]
) -> list[Media | None]:
    """Each input's share of the `entries`, in its prompt without the padding before it."""
    ids = on_host["input_ids"]
    if not entries:
        return [None] * len(ids)
    starts = on_host.get("attention_mask", np.ones_like(ids)).argmax(axis=1)
    rows = [row[start:] for row, start in zip(ids, starts, strict=True)]
    reader = MediaReader(model.placeholder_ids.values(), model.name, model.sharding.input_dtype)
    found = []
    for index, share in enumerate(split_by_rows(entries, rows, model.placeholder_ids)):
        types = {n: on_host[n][index, starts[index] :] for n in TOKEN_TYPES if n in on_host}
        found.append(reader.read(share | types, rows[index]) if share else None)
    return found


def _unknown_setting(config: Any) -> str | None:
    if config is None:
        return "a decoding loop of the model's own"
    mode: str = config.get_generation_mode().value
    if mode not in _DECODING_MODES:
        return mode.replace("_", " ")
    if config.guidance_scale not in (None, 1):
        return "guidance_scale"
    return next((name for name in _SETTINGS_NOT_FOLLOWED if getattr(config, name)), None)


def _numbers_of_equal_rows(inputs: Mapping[str, Ints], contents: Sequence[bytes]) -> Ints:
    """`contents` are the digests of the rows' media."""
    seen: dict[bytes, int] = {}
    rows = zip(np.hstack(list(inputs.values())), contents, strict=True)
    return np.array([seen.setdefault(row.tobytes() + content, len(seen)) for row, content in rows])


def _pad_id(config: Any) -> int:
    """`generate` pads with the first token that ends a sequence, if it has none for padding. Beam
    search also does if that one is 0."""
    is_passed_over = config.num_beams > 1 and config.pad_token_id == 0
    for ids in (None if is_passed_over else config.pad_token_id, config.eos_token_id):
        if ids is not None:
            return int(torch.as_tensor(ids).flatten()[0])
    return 0


def _places(rows: Ints, each: int, device: torch.device) -> torch.Tensor:
    """Where these rows lie in a tensor that has `each` entries for every row, such as its beams."""
    return upload((rows[:, None] * each + np.arange(each)).flatten(), device)


def _step_by_step(waves: Sequence[list[torch.Tensor]]) -> Iterator[list[torch.Tensor]]:
    """Takes each step's scores out of all the waves' lists. A wave that has ended gives zeros."""
    zeros = [steps[0].new_zeros(()).expand_as(steps[0]) for steps in waves]
    while any(waves):
        yield [steps.pop(0) if steps else zero for steps, zero in zip(waves, zeros, strict=True)]


def _join(
    waves: Sequence[Ints], count: int, parts: Sequence[torch.Tensor], fill: int = 0
) -> torch.Tensor:
    """Puts each wave's rows in their places, and fills those that are shorter on the right."""
    each = len(parts[0]) // len(waves[0])
    whole = parts[0].new_full((count * each, *max(part.shape[1:] for part in parts)), fill)
    for rows, part in zip(waves, parts, strict=True):
        columns = whole if part.ndim == 1 else whole[:, : part.shape[1]]
        columns[_places(rows, each, whole.device)] = part
    return whole


def _may_know_rows(function: object) -> bool:
    """Most of transformers' own treat all rows alike, and `generate` must see their types."""
    kind = type(function)
    return not kind.__module__.startswith("transformers.") or kind.__name__.startswith(_BY_ROW)


def _copied(attributes: dict[str, Any]) -> dict[str, Any]:
    """Copies the containers among them, and the arrays and tensors in those but for large tables.
    Other objects, such as a tokenizer, are shared."""

    def copy_of(value: Any) -> Any:
        is_small = isinstance(value, torch.Tensor | np.ndarray) and value.nbytes <= _STATE_BYTES
        if is_small and isinstance(value, torch.Tensor):
            return value.clone()
        return value.copy() if is_small or isinstance(value, set) else value

    copies: dict[str, Any] = map_leaves(copy_of, attributes)
    return copies


class _AmongAllRows:
    """Calls a logits processor or a stopping criterion with a wave's rows in their places in the
    whole batch. The other places hold copies of the wave's first row, whose results are dropped."""

    def __init__(self, function: Callable[..., Any], rows: Ints, count: int) -> None:
        self._function, self._rows, self._count = function, rows, count

    def __getattr__(self, name: str) -> Any:
        return getattr(self._function, name)  # `generate` looks for a criterion's `eos_token_id`

    def __call__(self, input_ids: torch.Tensor, scores: Any) -> torch.Tensor:
        each = len(input_ids) // len(self._rows)
        places = _places(self._rows, each, input_ids.device)
        sources = places.new_zeros(self._count * each)
        sources[places] = torch.arange(len(places), device=places.device)
        if isinstance(scores, torch.Tensor):  # a criterion gets all the steps' scores, or none
            scores = scores[sources]
        result = torch.as_tensor(self._function(input_ids[sources], scores), device=places.device)
        return result[places] if result.shape[:1] == sources.shape else result
