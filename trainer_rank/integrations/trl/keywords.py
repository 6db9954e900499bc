"""Refuses a call of the model that has a keyword whose effect would be lost."""

from collections.abc import Iterable, Set

from trainer_rank.errors import TrainerRankRuntimeSupportError

_OF_OTHER_MEDIA = ("pixel", "image", "video", "audio", "input_features")


def check_keywords(given: Iterable[str], known: Set[str]) -> None:
    unknown = sorted(set(given) - known)
    if not unknown:
        return
    found = f"The trainer passes {', '.join(unknown)} to the model"
    if any(word in name for name in unknown for word in _OF_OTHER_MEDIA):
        raise TrainerRankRuntimeSupportError(
            f"{found}, but trainer_rank runs only text. Use the stock trainer for images, video "
            "and audio."
        )
    raise TrainerRankRuntimeSupportError(
        f"{found}, which trainer_rank does not know and will not ignore. If the model does not "
        "need it, leave it out of the collator's batch. Otherwise use the stock trainer."
    )
