"""What `TrainerRankMixin` and TRL's trainers do alike."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

from torch import nn

from trainer_rank.integrations.hf_trainer.batch import without_first_labels
from trainer_rank.integrations.hf_trainer.compiling import LayerCompiler
from trainer_rank.integrations.hf_trainer.predictor import Predictor
from trainer_rank.integrations.hf_trainer.ranks import Ranks
from trainer_rank.integrations.hf_trainer.usage import HighestUsage
from trainer_rank.rank import TrainerRank
from trainer_rank.utils.messages import WarnOnce, warn

if TYPE_CHECKING:
    from transformers import Trainer as _Base
else:
    _Base = object


class TrainerWithRanks(_Base):  # type: ignore[misc]
    """Goes before a `Trainer`, and gives it `TrainerRank`s and the two arguments for them.

    It also decides which labels of a batch count, takes `torch_compile` over, keeps the `Predictor`
    of an evaluation, and logs the memory figures. The steps are its subclasses'.
    """

    def __init__(
        self,
        *args: Any,
        memory_budget: int | float | str | None = None,
        rank_options: Mapping[str, Any] | None = None,
        **kwargs: Any,
    ) -> None:
        self._ranks = Ranks(memory_budget, rank_options)
        self._highest_usage = HighestUsage()
        self._loop_predictor: Predictor | None = None  # of the evaluation loop under way
        self._warn_once = WarnOnce()
        self.__warned_of: set[str] = set()
        super().__init__(*args, **kwargs)

    def create_accelerator_and_postprocess(self) -> None:
        """The `Trainer` calls this before any model is prepared."""
        super().create_accelerator_and_postprocess()
        self._layer_compiler = LayerCompiler(self.accelerator)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], *args: Any, **kwargs: Any) -> Any:
        """Removes the labels that are not scored, before `num_items_in_batch` counts them."""
        return super().get_batch_samples(
            map(self._without_first_labels, epoch_iterator), *args, **kwargs
        )

    def log(self, logs: dict[str, float], *args: Any, **kwargs: Any) -> None:
        """Logs, with each training loss, the highest memory figures since the previous one."""
        if "loss" in logs:
            logs.update(self._highest_usage.take())
        super().log(logs, *args, **kwargs)

    def _training_rank(self, model: nn.Module) -> TrainerRank:
        return self._ranks.get("training", model, has_noise=self.neftune_noise_alpha is not None)

    def _without_first_labels(self, batch: Any) -> Any:
        cleaned = without_first_labels(batch)
        if cleaned is not batch:
            self._warn_once(
                "The first token after left padding has a label, which the stock Trainer predicts "
                "from padding. It is left out: loss and gradient are those of right padding."
            )
        return cleaned

    @contextmanager
    def _predicting(self, *, owns_step: bool) -> Iterator[None]:
        """Sets `_loop_predictor` for the evaluation loop that runs inside the block."""
        predictor = Predictor(self, self._warn_of_evaluation, owns_step=owns_step)
        outer, self._loop_predictor = self._loop_predictor, predictor
        try:
            with predictor.during_loop():
                yield
        finally:
            self._loop_predictor = outer

    def _warn_of_evaluation(self, message: str) -> None:
        self._warn_of("evaluation", message)

    def _warn_of(self, subject: str, message: str) -> None:
        """Warns once for each subject, though the message may have each batch's own figures."""
        if subject not in self.__warned_of:
            self.__warned_of.add(subject)
            warn(message)
