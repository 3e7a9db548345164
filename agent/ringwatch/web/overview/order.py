"""Sorts names as people do: mlx5_2 before mlx5_10."""

import re

DIGITS = re.compile(r"[0-9]+")


def naturally(name: str) -> str:
    return DIGITS.sub(lambda number: number[0].zfill(12), name)
