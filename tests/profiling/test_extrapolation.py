import numpy as np
import pytest

from trainer_rank.cost.scaling import ProbeInfo, Shape
from trainer_rank.profiling.extrapolation import Events, Trace, extrapolate, has_unexplained_sizes


def trace(shape, forward, backward=(), attention_calls=None, scratch=frozenset()):
    nothing = np.zeros(len(backward), int)
    events = Events(np.array([*forward, *backward]), attention_calls or {}, scratch)
    replayed, info = Events(np.arange(0), {}), ProbeInfo({}, 1, "float32", {})
    return Trace(shape, events, len(forward), nothing == 0, nothing, replayed, info)


def test_the_moment_that_wins_changes_with_the_size():
    def probe(n):
        forward = [40 * n, 4 * n * n, -4 * n * n, 8 * n]
        return trace(Shape(1, n), forward, [-8 * n, 90_000, -90_000, -40 * n])

    scaling = extrapolate(probe(11), [probe(67)], None)
    for n in (1, 100, 5000):
        peaks = scaling.at(Shape(1, n))
        assert peaks.forward == max(40 * n + 4 * n * n, 48 * n)
        assert peaks.retained == 48 * n
        assert peaks.backward == 40 * n + 90_000


def test_a_recurrent_layers_blocks_states_and_convolution_are_extended_exactly():
    def sizes(count, length):
        blocks = -(-length // 64)
        return [
            *[count * 1024] * blocks,  # a loop
            count * blocks * 40_000,
            count * (blocks + 1) ** 2 * 28,
            count * (length + 3) * 44,
            count * length**2 * 4,
            length * 52,
            77_777,
        ]

    def probe(*shape):
        return trace(Shape(*shape), sizes(*shape), [-size for size in sizes(*shape)])

    scaling = extrapolate(probe(1, 5), [probe(3, 127)], 64)
    for shape in ((1, 1), (40, 12), (2, 64), (2, 65), (7, 5000)):
        assert scaling.at(Shape(*shape)).retained == sum(sizes(*shape))


def test_attentions_temporaries_count_only_at_their_moment():
    def probe(n):
        return trace(Shape(1, n), [8 * n, 0, 100 * n], [-100 * n, -8 * n], {1: ("attention",)})

    scaling = extrapolate(probe(5), [probe(67)], None)
    terms = Shape(1, 100).terms(1)
    assert scaling.peaks(terms, [5000]).forward == 10_800
    assert scaling.peaks(terms, [50_000]).forward == 50_800


def test_a_librarys_scratch_space_stops_growing():
    def probe(n):
        size = 256 * (n + 20)
        return trace(Shape(1, n), [4 * n, size, -size], [-4 * n], scratch={size})

    scaling = extrapolate(probe(5), [probe(67)], None)
    assert scaling.at(Shape(1, 67)).forward == 4 * 67 + 256 * 87
    assert 4 * 10**6 + 256 * 87 < scaling.at(Shape(1, 10**6)).forward < 4.2 * 10**6


def test_a_workspace_made_during_a_probe_is_not_taken_to_grow():
    smaller, larger = trace(Shape(1, 11), [44], [-44]), trace(Shape(1, 67), [2**25, 268], [-268])
    assert extrapolate(smaller, [larger], None).at(Shape(1, 10_000)).forward == 2**25 + 40_000


def test_a_third_probe_tells_a_dequantised_weight_from_an_experts_rows():
    def probe(n):
        weight = [2**20, -(2**20)] if n > 8 else []
        expert = 64 * (n // 3 + 1)
        return trace(Shape(1, n), [*weight, 40 * n, expert, *weight], [-expert, -40 * n])

    assert has_unexplained_sizes(probe(5), probe(67), None)
    peaks = extrapolate(probe(5), [probe(67)], None, probe(131)).at(Shape(1, 6700))
    assert peaks.retained == pytest.approx(100 * (40 * 67 + 64 * 23), abs=5)
    assert peaks.forward == peaks.retained + 2**20


def test_plain_activations_need_no_third_probe():
    smaller, larger = (trace(Shape(1, n), [4096 * n, n + 9], [-n - 9, -4096 * n]) for n in (5, 67))
    assert not has_unexplained_sizes(smaller, larger, None)
