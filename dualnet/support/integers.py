"""Whole-number arithmetic that rounds up."""


def ceil_div(count: int, step: int) -> int:
    return -(-count // step)


def round_up(count: int, step: int) -> int:
    return ceil_div(count, step) * step
