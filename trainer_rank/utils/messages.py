"""Helps to word errors and warnings."""


def first_line(error: BaseException) -> str:
    """The cause of another library's error, without the stack and the advice that follow it."""
    return str(error).partition("\n")[0]
