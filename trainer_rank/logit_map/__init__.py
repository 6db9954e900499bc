"""`TrainerRank.map_logits`: any function of the full logits, without ever holding them all.

One call goes through these modules in order:

1. `mapper` checks the set-up, and finds the model's head and the memory that a chunk may take.
2. `function` joins that head and the user's `fn` into one function of some rows.
3. `sizing` tries it on a few rows, to measure its memory and to see that it treats rows apart.
4. `chunks` runs it on one chunk after another, and again in backward.
5. `gradient_sums` adds up the chunks' gradients of the head's own weights.

The checks of steps 3 and 4 each give a `verdict`, which is read without holding a GPU up.
"""
