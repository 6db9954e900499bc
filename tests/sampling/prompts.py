"""Padded prompts, and `rank.generate` beside the model's own."""

import json

import torch

from tests.architectures import VOCAB
from trainer_rank import PeakTracker

# About one token in twelve ends a row, so the rows finish at different steps.
SAMPLING = dict(max_new_tokens=12, do_sample=True, top_k=0, eos_token_id=list(range(2, 22)))
GREEDY = SAMPLING | dict(do_sample=False, top_k=None)


def prompts(lengths=(150, 100, 145), rows=6, seed=0):
    """Left-padded ids and their mask, with each prompt `rows` times."""
    generator = torch.Generator().manual_seed(seed)
    ids = torch.randint(22, VOCAB, (len(lengths), max(lengths)), generator=generator)
    mask = (torch.arange(max(lengths)) >= max(lengths) - torch.tensor(lengths)[:, None]).long()
    return (ids * mask).repeat_interleave(rows, 0), mask.repeat_interleave(rows, 0)


def seeded(sampler, ids, mask, **options):
    """What a model or a rank generates, and its peak."""
    torch.manual_seed(1)
    with PeakTracker("cpu") as tracker:
        return sampler.generate(input_ids=ids, attention_mask=mask, **options), tracker.peak_bytes


def records(log):
    """Those of the last call."""
    found = list(map(json.loads, log.read_text().splitlines()))
    return [record for record in found if record["call"] == found[-1]["call"]]
