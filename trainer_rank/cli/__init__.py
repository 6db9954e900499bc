"""The `trainer-rank` command. Nothing here is meant to be imported by other programs."""
