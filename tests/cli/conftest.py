from typing import NamedTuple

import pytest

from trainer_rank.cli.main import main


class Result(NamedTuple):
    status: int
    out: str
    err: str


@pytest.fixture
def command(capsys):
    def run(*arguments):
        capsys.readouterr()
        try:
            status = main([str(argument) for argument in arguments])
        except SystemExit as stop:
            status = stop.code
        return Result(status, *capsys.readouterr())

    return run


@pytest.fixture
def refusal(command):
    """The one line that a command fails with."""

    def run(*arguments):
        status, out, err = command(*arguments)
        assert status != 0 and not out
        assert err.startswith("trainer-rank") and err.count("\n") == 1
        return err

    return run
