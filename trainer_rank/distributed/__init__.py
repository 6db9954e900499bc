"""Several processes under DDP or FSDP2: what the ranks agree on, and when.

Start with `Coordinator`, and then read `DDPCoordinator` or `FSDP2Coordinator`. Both are built on
`Rendezvous`.
"""
