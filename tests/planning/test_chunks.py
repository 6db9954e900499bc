from dataclasses import replace

import numpy as np
import pytest

from trainer_rank.planning.chunks import Cutter, cut_into_chunks, last_readers
from trainer_rank.planning.tree import PackingOptions, PrefixIndex, PrefixTree
from trainer_rank.requests import IGNORE, OutputSpec, Request


def random_tree(seed):
    """Two tokens make many forks, duplicates, and requests that are prefixes of others."""
    rng, requests = np.random.default_rng(seed), []
    for _ in range(rng.integers(1, 12)):
        stem = requests[rng.integers(len(requests))].tokens if requests else np.arange(0)
        tokens = np.append(stem[: rng.integers(20)], rng.integers(2, size=rng.integers(9)))
        tokens = tokens if len(tokens) else np.arange(1)
        targets = np.where(np.arange(len(tokens)) < rng.integers(12), IGNORE, 1)
        requests.append(Request(0, (), tokens, OutputSpec(len(tokens), targets), "", True))
    [tree] = PrefixIndex(requests, PackingOptions(True)).trees(requests)
    return tree


def path_tokens(chunk):
    tokens = []
    for ancestor, stop in chunk.path():
        kept = ancestor.kept()
        assert stop in ancestor.exits or stop <= kept.stop
        piece = ancestor.pieces.requests[ancestor.handed_on]
        tokens[:0] = piece.tokens[: stop - kept.start].tolist()
    return tokens


@pytest.mark.parametrize("max_rows", [1, 2, 3, 7])
def test_chunks_compute_each_row_once_after_its_own_ancestors(max_rows):
    for tree in map(random_tree, range(150)):
        chunks = cut_into_chunks(tree, max_rows)
        rows, covered = [], {request: [] for request in tree.requests}
        for chunk in chunks:
            path, pieces = path_tokens(chunk), chunk.pieces
            assert len(path) == chunk.path_length
            exits = {exit for ancestor, _ in chunk.path() for exit in ancestor.exits}
            assert set(chunk.starts.tolist()) <= {0, *exits}
            assert pieces.rows <= max_rows
            for piece, start, shared, owner in zip(
                pieces.requests, chunk.starts, pieces.shared, chunk.owners, strict=True
            ):
                tokens = (*path[:start], *piece.tokens.tolist())
                rows += [tokens[: end + 1] for end in range(start + shared, len(tokens))]
                if owner is not None:
                    assert tokens == tuple(owner.tokens[: len(tokens)])
                    covered[owner] += range(start, len(tokens))
        prefixes = {tuple(r.tokens[: n + 1]) for r in tree.requests for n in range(len(r.tokens))}
        assert sorted(rows) == sorted(prefixes)
        for request, positions in covered.items():
            assert positions == list(range(positions[0], len(request.tokens)))
            assert positions[0] <= request.spec.first_needed


@pytest.mark.parametrize("max_rows", [1, 2, 3, 7])
def test_state_lasts_only_until_the_last_chunk_whose_path_runs_through_it(max_rows):
    trees = map(random_tree, range(50))
    chunks = [chunk for tree in trees for chunk in cut_into_chunks(tree, max_rows)]
    expected = {chunk: chunk for chunk in chunks}
    expected |= {ancestor: chunk for chunk in chunks for ancestor, _ in chunk.path()}
    assert last_readers(chunks, None) == expected


def test_a_windowed_layer_keeps_only_what_the_next_chunk_sees():
    request = Request(0, (), np.arange(30), OutputSpec(30), "", True)
    [tree] = PrefixIndex([request], PackingOptions(True)).trees([request])
    chunks = cut_into_chunks(tree, 10)
    assert [chunk.kept() for chunk in chunks] == [range(10), range(10, 20), range(0)]
    assert [chunk.kept(4) for chunk in chunks] == [range(7, 10), range(17, 20), range(0)]


def test_the_last_chunk_alone_is_that_of_the_whole_cut():
    for tree in map(random_tree, range(50)):
        cutter = Cutter(tree, keeps_media_whole=False)
        alone, last = cutter.last_chunk(3), cutter.chunks(3)[-1]
        assert (alone.pieces.requests, alone.owners) == (last.pieces.requests, last.owners)


def test_a_chunk_like_an_earlier_one_has_the_figures_of_its_own_pieces():
    for tree in map(random_tree, range(50)):
        for chunk in cut_into_chunks(tree, 2):
            own = PrefixTree(chunk.pieces.requests, chunk.pieces.shared, packed=True)
            for name in "key", "lengths", "rows", "pairs", "projected_rows":
                assert np.array_equal(getattr(chunk.pieces, name), getattr(own, name))


def test_a_part_of_a_spec_has_the_properties_that_its_own_arrays_give():
    rng = np.random.default_rng(0)
    targets, mask = np.where(rng.random(40) < 0.5, IGNORE, 1), rng.random(40) < 0.3
    for outputs in {}, {"top_k": 2}, {"logits": True}, {"logits": True, "output_mask": mask}:
        part = OutputSpec(40, targets, **outputs).between(7, 29)
        for name in "kinds", "pool", "pooled_bits", "projected_bits", "sizes":
            assert getattr(part, name) == getattr(replace(part), name)
