"""CPU kernels for PyTorch's two CUDA operators that take many sequences in one call.

They follow the real ones' layouts and limits, and the faults that the back end has to avoid.
"""

from contextlib import contextmanager
from itertools import pairwise

import torch


class Sequences:
    """Plain attention for each sequence, with the causal mask aligned to its last key."""

    def __init__(self, starts_q, starts_k, causal, window, scale, dropout, seed):
        assert starts_q.dtype == starts_k.dtype == torch.int32
        starts = pairwise(starts_q.tolist()), pairwise(starts_k.tolist())
        self.spans = [(slice(*q), slice(*k)) for q, k in zip(*starts, strict=True)]
        assert all(span.stop > span.start for pair in self.spans for span in pair)
        self.causal, self.window, self.scale, self.dropout = causal, window, scale, dropout
        self.generator = torch.Generator().manual_seed(int(seed))

    def longest(self):
        return [
            max(span.stop - span.start for span in side) for side in zip(*self.spans, strict=True)
        ]

    def forward(self, q, k, v):
        outs, log_sums = [], []
        for queries, keys in self.spans:
            scores = self._scores(q[queries], k[keys])
            weights = scores.softmax(-1) * self._kept(scores)
            outs.append(torch.einsum("hqk,khd->qhd", weights, _each_head(v[keys], q)))
            log_sums.append(scores.logsumexp(-1))
        return torch.cat(outs).to(q.dtype), log_sums

    def backward(self, grad, q, k, v, out, log_sums, window_from_first_key=False):
        parts = []
        for (queries, keys), log_sum in zip(self.spans, log_sums, strict=True):
            scores = self._scores(q[queries], k[keys], window_from_first_key)
            weights, kept = (scores - log_sum[..., None]).exp(), self._kept(scores)
            g, own_q = _wide(grad[queries]), _wide(q[queries])
            grad_weights = torch.einsum("qhd,khd->hqk", g, _each_head(v[keys], q)) * kept
            grad_scores = weights * (grad_weights - (g * out[queries]).sum(-1).T[..., None])
            grad_q = torch.einsum("hqk,khd->qhd", grad_scores, _each_head(k[keys], q))
            grad_k = torch.einsum("hqk,qhd->khd", grad_scores, own_q) * self.scale
            grad_v = torch.einsum("hqk,qhd->khd", weights * kept, g)
            grouped = (x.unflatten(1, (k.shape[1], -1)).sum(2) for x in (grad_k, grad_v))
            parts.append((grad_q * self.scale, *grouped))
        return tuple(torch.cat(part).to(q.dtype) for part in zip(*parts, strict=True))

    def _scores(self, q, k, window_from_first_key=False):
        scores = torch.einsum("qhd,khd->hqk", _wide(q), _each_head(k, q)) * self.scale
        behind = torch.arange(len(q))[:, None] - torch.arange(len(k))
        ancestors = len(k) - len(q)
        if self.causal:
            scores.masked_fill_(behind + ancestors < 0, -torch.inf)
        if self.window is not None:
            distance = behind if window_from_first_key else behind + ancestors
            scores.masked_fill_(distance >= self.window, -torch.inf)
        return scores

    def _kept(self, scores):
        if not self.dropout:
            return 1
        kept = torch.rand(scores.shape, generator=self.generator) >= self.dropout
        return kept.to(scores.dtype) / (1 - self.dropout)


def _wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, torch.float32))


def _each_head(per_key, q):
    return _wide(per_key).repeat_interleave(q.shape[1] // per_key.shape[1], dim=1)


def _seed(dropout):
    return torch.randint(2**31, ()) if dropout else torch.tensor(0)


def _flash_sequences(starts_q, starts_k, max_q, max_k, dropout, causal, seed, options):
    left = options.get("window_size_left")
    window = None if left is None else left + 1
    sequences = Sequences(starts_q, starts_k, causal, window, options["scale"], dropout, seed)
    longest_q, longest_k = sequences.longest()
    assert max_q >= max(2, longest_q)
    assert max_k >= longest_k
    return sequences


def flash_forward(q, k, v, starts_q, starts_k, max_q, max_k, dropout, causal, _debug, **options):
    if not (q.shape[2] == v.shape[2] <= 256 and q.shape[2] % 8 == 0):
        raise RuntimeError("FlashAttention does not take these widths")
    seed = _seed(dropout)
    sequences = _flash_sequences(starts_q, starts_k, max_q, max_k, dropout, causal, seed, options)
    out, log_sums = sequences.forward(q, k, v)
    return out, torch.cat(log_sums, 1), seed, torch.tensor(0), q.new_empty(0)


def flash_backward(grad, q, k, v, out, log_sum, *arguments, **options):
    assert log_sum.is_contiguous()
    sequences = _flash_sequences(*arguments[:-1], options)
    return sequences.backward(grad, q, k, v, out, [log_sum[:, rows] for rows, _ in sequences.spans])


def _efficient_sequences(starts_q, starts_k, dropout, mask_type, seed, options):
    assert mask_type in (0, 2)
    window, scale = options.get("window_size"), options["scale"]
    return Sequences(starts_q, starts_k, mask_type == 2, window, scale, dropout, seed)


def efficient_forward(q, k, v, _bias, starts_q, starts_k, max_q, _, dropout, mask, *__, **options):
    assert q.shape[2] == k.shape[2], "older releases have no grouped heads"
    assert q.shape[3] % 4 == v.shape[3] % 4 == 0
    seed = _seed(dropout)
    sequences = _efficient_sequences(starts_q, starts_k, dropout, mask, seed, options)
    out, log_sums = sequences.forward(q[0], k[0], v[0])
    padded = log_sums[0].new_full((len(log_sums), q.shape[2], -(-max_q // 32) * 32), torch.nan)
    for row, log_sum in zip(padded, log_sums, strict=True):
        row[:, : log_sum.shape[1]] = log_sum
    return out[None], padded, seed, torch.tensor(0), max_q, 0


def efficient_backward(grad, q, k, v, _bias, out, starts_q, starts_k, *arguments, **options):
    max_q, max_k, padded, dropout, seed, _offset, mask_type, _ = arguments
    sequences = _efficient_sequences(starts_q, starts_k, dropout, mask_type, seed, options)
    assert [max_q, max_k] == sequences.longest()
    assert padded.shape[2] % 32 == 0
    spans = zip(padded, sequences.spans, strict=True)
    log_sums = [row[:, : rows.stop - rows.start] for row, (rows, _) in spans]
    tensors = (tensor[0] for tensor in (grad, q, k, v, out))
    gradients = sequences.backward(*tensors, log_sums, window_from_first_key=True)
    return *(gradient[None] for gradient in gradients), None


KERNELS = {
    "_flash_attention_forward": flash_forward,
    "_flash_attention_backward": flash_backward,
    "_efficient_attention_forward": efficient_forward,
    "_efficient_attention_backward": efficient_backward,
}


@contextmanager
def registered(**replaced):
    """Registers the kernels for the CPU, with these in place of the right ones."""
    with torch.library._scoped_library("aten", "IMPL") as library:
        for name, kernel in (KERNELS | replaced).items():
            library.impl(name, kernel, "CPU")
        yield
