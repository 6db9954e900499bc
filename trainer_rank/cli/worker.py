"""The script that `trainer-rank sft` and its kin have a launcher start, in place of TRL's."""

import os

from trainer_rank.cli.main import main
from trainer_rank.integrations.trl.commands import IN_WORKER

if __name__ == "__main__":
    os.environ[IN_WORKER] = "1"
    raise SystemExit(main())
