"""Strategies for answering with code, compared side by side on a dataset."""

from langcode.evals._dataset import Question, read_dataset
from langcode.evals._results import Results
from langcode.evals._runner import aevaluate, evaluate
from langcode.evals._strategies import Task

__all__ = ["Question", "Results", "Task", "aevaluate", "evaluate", "read_dataset"]
