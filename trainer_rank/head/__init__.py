"""The vocabulary head, a chunk at a time. Nothing vocabulary-wide is saved for backward.

`readout` turns a child's requests into projections. `linear` runs them for a plain linear layer,
`module` for any other head, and `vocab_parallel` for a weight that is sharded by vocabulary.
`cost` counts the memory that they take.
"""
