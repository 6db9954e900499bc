"""`TrainerRank.generate`: the model's own `generate`, with its forwards kept inside the budget.

This is no inference engine. Decoding rules, logits processors, stopping and the cache are all
transformers'. We only choose which rows go into each `generate`, and answer its calls of the model
with less work. In reading order:

- `sampler.py`: one call, from its arguments to its result.
- `prompts.py`: the arguments as rows, a wave's part of them, and the waves' results put together.
- `admission.py` and `waves.py`: how much a wave may take, and the fewest waves that keep to it.
- `forking.py`: a wave's forwards, with each prompt once and without the rows that have finished.
- `media.py`: the prompts' images, video and audio, which are encoded once and swapped in.
- `measuring.py`: the check that a model may be forked, and the probes of its memory.
- `memory.py`: a wave's memory at any size, from those probes.
"""
