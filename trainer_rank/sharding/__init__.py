"""What a model may be wrapped in, and how one forward and one backward run under FSDP2.

This package lies below `model`, so that every forward of a model can go through its `Sharding`. It
never decides what runs. `distributed`, which lies above `execution`, makes the ranks agree on that,
and gives `FSDP2Sharding` the `Peers` through which it meets them. In reading order:

- `wrappers.py`: takes DDP and `torch.compile` off a model, and refuses other engines.
- `base.py`: `Sharding`, which is all that the code that runs a model needs to know.
- `fsdp2.py`: one child's forward and backward as a whole step of FSDP2.
- `fsdp2_collectives.py`: what takes the place of FSDP2's collectives during that step.
- `fsdp2_state.py`: every use of FSDP2's private state.
"""
