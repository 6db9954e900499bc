"""`python -m trainer_rank` is the `trainer-rank` command."""

from trainer_rank.cli.main import main

if __name__ == "__main__":
    raise SystemExit(main())
