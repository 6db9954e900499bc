"""The vocabulary head, a tile of logits at a time. Nothing vocabulary-wide is saved for backward.

`readout` turns a child's requests into projections. `linear` runs them for a plain linear layer,
`module` for any other head, and `vocab_parallel` for a weight that is sharded by vocabulary.
`cost` counts the memory that they take, and has to change with what they allocate.

A linear head walks its `tiles` with a `matmul` and two `kernels`. `reference` says what those
compute, and `csrc/head` has to match it.
"""
