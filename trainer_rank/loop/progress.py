"""The bar behind `progress=True`."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager


@contextmanager
def token_bar(total: int, shown: bool) -> Iterator[Callable[[int], object]]:
    """Gives the function that advances it."""
    if not shown:
        yield lambda _: None
        return
    from tqdm.auto import tqdm  # slow to import, and it starts a thread

    # A bar inside another, such as one over the steps, is cleared when it ends.
    with tqdm(total=total, unit="tok", unit_scale=True, leave=None) as bar:
        yield bar.update
