import numpy as np

from trainer_rank.memory.envelope import Shape, Trace, measure


def trace(rows, forward, backward=()):
    events = np.array([*forward, *backward])
    return Trace(rows, events, len(forward), np.arange(0), np.zeros_like(events), {}, None)


def test_the_moment_that_wins_changes_with_the_size():
    def probe(n):
        forward = [40 * n, 4 * n * n, -4 * n * n, 8 * n]
        return trace(n, forward, [-8 * n, 90_000, -90_000, -40 * n])

    measured = measure(probe(11), probe(67))
    for n in (1, 100, 5000):
        shape = Shape(n, n * n)
        assert measured.forward.at(shape) == max(40 * n + 4 * n * n, 48 * n)
        assert measured.retained.at(shape) == 48 * n
        assert measured.backward.at(shape) == 40 * n + 90_000


def test_a_loop_over_chunks_grows_with_the_rows():
    measured = measure(trace(11, [512] * 2, [-512] * 2), trace(67, [512] * 9, [-512] * 9))
    assert measured.retained.at(Shape(670, 0)) >= 512 * 84


def test_a_workspace_made_during_a_probe_is_not_priced_per_row():
    measured = measure(trace(11, [44], [-44]), trace(67, [2**25, 268], [-268]))
    assert measured.forward.at(Shape(10_000, 0)) == 2**25 + 40_000
