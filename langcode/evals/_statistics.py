"""Means of scores, and how far to trust them."""

import math
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Estimate:
    total: float
    n: int
    mean: float
    se: float
    """For scores of 0 and 1, this is sqrt(p * (1 - p) / n)."""
    clustered_se: float
    """Allows for trials of one question going the same way. With one trial each, it equals `se`."""


def estimate(scores: Sequence[tuple[str, float]]) -> Estimate:
    """From pairs of a question's id and a score."""
    n = len(scores)
    total = math.fsum(score for _, score in scores)
    mean = total / n
    by_question: defaultdict[str, float] = defaultdict(float)
    for question, score in scores:
        by_question[question] += score - mean
    se = math.hypot(*(score - mean for _, score in scores)) / n
    return Estimate(total, n, mean, se, math.hypot(*by_question.values()) / n)
