"""What every trainer is built on: a `TrainerRank` for each model, a measured step, and its log.

There are two kinds of trainer, which differ in who computes the loss. `TrainerRankMixin` replaces
the `Trainer`'s step, and adds up the cross-entropy itself (`mixin.py`). `TrlTrainer` lets TRL's
step run, and answers its calls of the model (`trl/base.py`). Both read a collator's tensors with
`batch.py`, and learn from `layout.py` whether padding or packing changes the stock result.
"""

import logging
import sys
from collections.abc import Callable, Generator, Hashable, Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, ExitStack, closing, contextmanager, nullcontext
from functools import partial
from typing import TYPE_CHECKING, Any, NamedTuple, Self

import torch
from torch import nn
from torch.distributed import ReduceOp

from trainer_rank import reading
from trainer_rank.errors import TrainerRankMemoryError
from trainer_rank.integrations.batch import without_first_labels
from trainer_rank.integrations.checkpoints import CheckpointedProfiles
from trainer_rank.integrations.hooks import guarding_hooks, left_out_of_sums
from trainer_rank.integrations.predictions import Predictor
from trainer_rank.integrations.settings import plain_checkpointing, read_rank_options
from trainer_rank.integrations.step_log import LoggedRank, Step, StepLog
from trainer_rank.model import discovery
from trainer_rank.outputs import MicroBatch
from trainer_rank.sharding.wrappers import unwrap
from trainer_rank.utils import dynamo
from trainer_rank.utils.messages import WarnOnce
from trainer_rank.utils.patching import Patch, call_patched, shadow
from trainer_rank.utils.sizes import format_bytes
from trainer_rank.utils.stopwatch import logger, reporting_measurements

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object

# The trained model has two roles, because under DDP only training is given the wrapped model.
POLICY, EVALUATED_POLICY = "policy", "evaluated policy"

_MIB = 2**20


class Role(NamedTuple):
    """A model in one of its uses, such as the policy or the reference, and what is known of it."""

    model: nn.Module  # with any wrappers
    rank: LoggedRank
    measured: dict[Hashable, Any]  # what its own forward did, by the kind of batch


class MeasuredLoop:
    """One batch's `forward_micro_batches()`, which counts its micro-batches.

    It is a context manager, and a loop that is still suspended at the end of the block is resumed
    there. So the loop's body can be code that we do not call, such as TRL's loss and backward.

    Attributes:
        sums_gradients: Whether it does so under DDP. If not, each process keeps its own gradient,
            as under `no_sync()`, and the next loop that sums takes their mean.
        has_hooks: Whether any trained parameter has a gradient hook.
    """

    def __init__(self, role: Role, device: torch.device, processes: int = 1) -> None:
        self.role, self.device, self._processes = role, device, processes
        self.sums_gradients, self.has_hooks = True, False
        self._open = ExitStack()
        self._batches: Iterator[MicroBatch] | None = None
        self.count = 0

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        """Resumes the loop, which then learns from the step and sums the ranks' gradients."""
        with self._open:
            if kind is None and self._batches is not None:
                next(self._batches, None)

    @property
    def has_begun(self) -> bool:
        return self._batches is not None

    @property
    def divisor(self) -> int:
        """What to divide a loss by. The stock gradient is the mean over the processes."""
        return self._processes if self.sums_gradients or not unwrap(self.role.model).ddp else 1

    def begin(
        self,
        items: Sequence[object],
        *,
        forward_context: Callable[[], AbstractContextManager[object]] = nullcontext,
        **options: Any,
    ) -> Iterator[MicroBatch]:
        """Returns the micro-batches of `items`. Only the forwards run in `forward_context`."""
        ddp = unwrap(self.role.model).ddp
        if ddp is not None and not self.sums_gradients:
            self._open.enter_context(left_out_of_sums(ddp, ddp.module.parameters()))
        batches = self._counted(items, forward_context, options)
        self._batches = self._open.enter_context(closing(batches))
        return self._batches

    def _counted(
        self,
        items: Sequence[object],
        forward_context: Callable[[], AbstractContextManager[object]],
        options: Mapping[str, Any],
    ) -> Generator[MicroBatch, None, None]:
        with closing(self.role.rank.forward_micro_batches(items, **options)) as loop:
            while True:
                with forward_context():
                    batch = next(loop, None)
                if batch is None:
                    return
                self.count += 1
                yield batch
                del batch


class TrainerCore(_Base):  # type: ignore[misc]
    """Goes before a `Trainer` among a class's bases, and adds `memory_budget` and `rank_options`.

    A subclass writes the steps, from these parts:

    - `_role(name, model)` gives a model its `TrainerRank`. Any name will do, so a teacher or a
      reward model needs no change here.
    - `_training(role)` goes around one batch's forwards and backwards.
    - `_step_log.naming(name)` goes around a pass that is not the update, and names it in the log.
    - `_predictor` makes the predictions of the evaluation loop that is under way.
    - `_compiled_layers(model)` applies `torch_compile`.
    - `_planned_layers(model)` leaves it to the planner which layers are recomputed.
    """

    # Whether the loss has only a few values for each token, so that it needs no trial on one item.
    _LOSS_IS_LIGHT = False

    def __init__(
        self,
        *args: Any,
        memory_budget: int | float | str | None = None,
        rank_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self.__options = read_rank_options(memory_budget, rank_options)
        self._roles: dict[str, Role] = {}
        self._training_loop: MeasuredLoop | None = None  # of the training step under way
        self._predictor: Predictor | None = None  # of the evaluation loop under way
        self.__highest_figures: dict[str, float] = {}  # since they were last logged
        self.__step: Step | None = None  # between two batches whose gradients are accumulated
        self.__has_reported = False
        self._warn_once = WarnOnce()
        self._step_log = StepLog(reading.file("log", self.__options.get("log")), self._warn_once)
        self.__profiles = CheckpointedProfiles(self._warn_once)
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The `Trainer` calls this before any model is prepared."""
        super().create_accelerator_and_postprocess()
        self.__compile_options = _take_over_compilation(self.accelerator)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Removes the labels that are not scored, before `num_items_in_batch` counts them.

        The `Trainer` calls this before each step of the optimizer.
        """
        if self.__step is not None:  # training was stopped in the middle of it
            self.__step.close()
            self.__step = None
        return super().get_batch_samples(
            map(self._without_first_labels, epoch_iterator), *args, **kwargs
        )

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        """Runs the stock loop, with one `Predictor` for all its steps."""
        predictor = Predictor(self, self._warn_of_evaluation, owns_step=self._owns_predictions())
        outer, self._predictor = self._predictor, predictor
        try:
            with reporting_measurements(self.__report), predictor.during_loop():
                return super().evaluation_loop(*args, **kwargs)
        finally:
            self._predictor = outer

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self.__highest_figures)
            self.__highest_figures = {}
        super().log(logs, *args, **kwargs)

    def _save_rng_state(self, output_dir: str) -> None:
        """Every process calls this for a checkpoint that can be resumed, before it is pushed."""
        super()._save_rng_state(output_dir)
        ranks = {name: role.rank for name, role in self._roles.items()}
        self.__profiles.save(output_dir, self.args.process_index, ranks)

    def _load_optimizer_and_scheduler(self, checkpoint: str | None) -> None:
        """Every process calls this when it resumes, before any model has run."""
        super()._load_optimizer_and_scheduler(checkpoint)
        if checkpoint is not None:
            self.__profiles.load(checkpoint, self.args.process_index)

    def _role(self, name: str, model: nn.Module) -> Role:
        """The role of this name. It is made at its first use, and again if its model changes."""
        if name not in self._roles or self._roles[name].model is not model:
            options, is_light = self._rank_options(name), self._LOSS_IS_LIGHT and name == POLICY
            rank = LoggedRank(model, self._step_log, is_light, data="local", **options)
            self._roles[name] = Role(model, rank, {})
        self.__profiles.restore(name, self._roles[name].rank)
        return self._roles[name]

    def _rank_options(self, role_name: str) -> dict[str, Any]:
        options = dict(self.__options)
        # NEFTune draws its noise for each row, so no two rows are alike.
        has_noise = role_name == POLICY and self.neftune_noise_alpha is not None
        options.setdefault("share_prefixes", not has_noise)
        if role_name not in (POLICY, EVALUATED_POLICY):  # a profile belongs to one model
            options["profile"] = None
        return options

    @contextmanager
    def _training(self, role: Role) -> Iterator[MeasuredLoop]:
        """Gives one batch its loop, defers its gradient hooks, and measures it with its step.

        The block has to divide its loss by the loop's `divisor`.
        """
        step, self.__step = self.__step or self.__new_step(), None
        try:
            loop = MeasuredLoop(role, self.args.device, self.accelerator.num_processes)
            self._training_loop, state = loop, self.accelerator.gradient_state
            # This is whether the stock backward would reduce the gradient over the processes.
            syncs = state.sync_gradients or state.plugin_kwargs.get("sync_each_batch", False)
            loop.sums_gradients = syncs
            with guarding_hooks(role.model, role.rank, syncs) as loop.has_hooks:
                with reporting_measurements(self.__report), self._step_log.during(step), loop:
                    yield loop
                peak_bytes = step.peak_bytes  # before a hook makes an optimizer's state
            if not self.accelerator.sync_gradients:
                self.__step = step
        finally:
            self._training_loop = None
            if self.__step is None:
                step.close()
        figures = {
            "memory_peak_mib": peak_bytes / _MIB,
            "memory_predicted_mib": step.predicted_bytes / _MIB,
            "micro_batches": loop.count,
        }
        values = torch.tensor(list(figures.values()), dtype=torch.float32, device=loop.device)
        role.rank.reduce(values, ReduceOp.MAX)
        for name, value in zip(figures, values.tolist(), strict=True):
            self.__highest_figures[name] = max(value, self.__highest_figures.get(name, 0))
        budget_bytes = self.__options.get("memory_budget")
        if budget_bytes is not None and peak_bytes > budget_bytes:
            self._warn_once(
                f"A training step peaked at {format_bytes(peak_bytes)}, which is over the "
                f"memory_budget of {format_bytes(budget_bytes)}. A step has the gradients of its "
                "earlier batches, and whatever your own functions allocate in it.",
                subject="step over the budget",
            )

    def __report(self, line: str) -> None:
        """Logs a line. The first is also shown beside the progress bar, unless the user has chosen
        a level of logging that either shows it already or asks for quiet."""
        from tqdm.auto import tqdm

        logger.info(line)
        is_chosen = logger.level != logging.NOTSET or logger.isEnabledFor(logging.INFO)
        is_quiet = self.args.log_level in ("error", "critical") or not self.is_local_process_zero()
        if not (self.__has_reported or is_chosen or is_quiet):
            tqdm.write(line, file=sys.stderr)
        self.__has_reported = True

    def __new_step(self) -> Step:
        fields = {"step": self.state.global_step + 1}
        if self.accelerator.num_processes > 1:
            fields["rank"] = self.accelerator.process_index
        budget_bytes = self.__options.get("memory_budget")
        return Step(self.args.device, budget_bytes, self._kept_bytes(), fields)

    def _kept_bytes(self) -> int:
        """The device's memory that holds data from one step to the next, which each is charged."""
        return 0

    def _accumulation_divisor(self, num_items_in_batch: torch.Tensor | int | None) -> int:
        """What the stock step divides the result of `compute_loss` by.

        That is 1 if the loss is already divided by the count of all the accumulated batches.
        """
        is_scaled = getattr(self, "loss_is_scaled_for_ga", None)
        if is_scaled is None:
            is_scaled = self.model_accepts_loss_kwargs and num_items_in_batch is not None
        return 1 if is_scaled else int(self.current_gradient_accumulation_steps)

    def _owns_predictions(self) -> bool:
        """Whether our predictions go straight to the evaluation loop, past no code of the user's.

        Only then may they be preprocessed early, or be in host memory.
        """
        raise NotImplementedError

    def _compiled_layers(self, model: nn.Module) -> list[Patch]:
        """Patches that apply `torch_compile=True` to each layer, in place of the whole model.

        They go around our own passes only, so generation and the trained model stay uncompiled.
        """
        if self.__compile_options is None:
            return []
        layers = list(_layers_in(model))
        if not layers:
            self._warn_once(
                f"{discovery.name_of(model)} runs uncompiled, because transformers does not mark "
                "its layers. Call compile() on each of them in place of torch_compile, and they "
                "stay compiled."
            )
        compiler = torch.compile(**self.__compile_options)
        return [
            shadow(layer, "forward", compiler(layer.forward))
            for layer in layers
            if dynamo.compilation_of(layer) is None and not dynamo.is_disabled(layer)
        ]

    def _planned_layers(self, model: nn.Module) -> list[Patch]:
        """Patches that set aside the options of checkpointing that only save memory."""
        if self.__options.get("recompute") == "model":
            return []
        return plain_checkpointing(self.args, model)

    def _without_first_labels(self, batch: Any) -> Any:
        cleaned = without_first_labels(batch)
        if cleaned is not batch:
            self._warn_once(
                "The first token after left padding has a label, which the stock Trainer predicts "
                "from padding. It is left out: loss and gradient are those of right padding."
            )
        return cleaned

    def _warn_of_evaluation(self, message: str) -> None:
        self._warn_once(message, subject="evaluation")


@contextmanager
def explaining_memory_errors() -> Iterator[None]:
    """Adds a note to a memory error, whose items and requests a trainer's user has never seen."""
    try:
        yield
    except TrainerRankMemoryError as error:
        error.add_note(
            "In a trainer, a request is one sequence, and an item is one sequence, a pair or a "
            "whole batch. To cut or drop them, shorten the longest examples, as max_length and "
            "max_completion_length do in TRL, or take them out of the data set."
        )
        raise


def _take_over_compilation(accelerator: Any) -> dict[str, Any] | None:
    """Stops an `Accelerator` from compiling its models, and returns the options that it had.

    A child cannot run a graph of the whole model, since it has our hooks and masks in it, and
    accelerate's wrapper would hide FSDP2's root. A child does keep compiled layers compiled.
    """
    from accelerate.utils import DynamoBackend

    plugin = accelerator.state.dynamo_plugin
    if plugin.backend == DynamoBackend.NO:
        return None
    # All the accelerators of a process share the plugin, so it cannot be changed for good.
    switched_off = [(vars(plugin), "backend", DynamoBackend.NO)]
    accelerator.prepare = partial(call_patched, switched_off, accelerator.prepare)
    accelerator.prepare_model = partial(call_patched, switched_off, accelerator.prepare_model)
    return dict(plugin.to_kwargs())


def _layers_in(module: nn.Module) -> Iterator[nn.Module]:
    from transformers import GradientCheckpointingLayer

    if isinstance(module, GradientCheckpointingLayer):
        yield module
    else:
        for part in module.children():
            yield from _layers_in(part)
