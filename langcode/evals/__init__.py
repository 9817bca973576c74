"""Compare ways of answering with code, side by side on a dataset."""

from langcode.evals._dataset import Dataset, Question, read_dataset
from langcode.evals._evaluation import Scorer
from langcode.evals._kernels import ExecutorFactory
from langcode.evals._results import Results
from langcode.evals._runner import aevaluate, evaluate
from langcode.evals._strategies import Strategy, Task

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
