"""Compares ways of answering questions with code, side by side on a dataset.

A *strategy* is a way of answering, and a *trial* is one try of one strategy on one question. An evaluation
goes through these files:

1. `_evaluate.py` has `evaluate`, which checks the options and decides which trials still have to run.
2. `_dataset.py` reads the questions.
3. `_trials.py` runs each trial: a strategy from `_strategies.py` answers in a fresh kernel, and the answer is
   scored in another. `_expected_values.py` scores answers that are values. `_dask.py` runs the same code on a
   cluster.
4. `_results_file.py` appends each finished trial to a file, so that an interrupted evaluation can resume.
5. `_results.py` has `Results`, which shows that file with the statistics and the chart from `_summary.py`.
"""

from langcode.evals._dataset import Dataset, Question, read_dataset
from langcode.evals._evaluate import aevaluate, evaluate
from langcode.evals._results import Results
from langcode.evals._strategies import Strategy, Task
from langcode.evals._trials import ExecutorFactory, Scorer

__all__ = [
    "Dataset",
    "ExecutorFactory",
    "Question",
    "Results",
    "Scorer",
    "Strategy",
    "Task",
    "aevaluate",
    "evaluate",
    "read_dataset",
]
