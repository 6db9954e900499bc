"""Attention over a packed prefix tree, and over the keys of earlier chunks, with no square mask.

`layout` lays a tree out as rows, and says which keys each row sees. `function` is what a model's
layers call. It hands each call to the `backend` that `choice` has picked and checked: `tiled` on
the CPU, and on a GPU `varlen`, which runs `varlen_calls` on one of PyTorch's `kernels`. In a chunk,
`carried` adds the keys of earlier chunks.
"""
