"""Whether the agent solves more problems in three model calls than plain feedback or resampling does.

python benchmarks/humaneval.py HumanEval.jsonl.gz [--out FILE] [--limit N] [--trials N] [--chart FILE]
python benchmarks/humaneval.py --show FILE [--chart FILE]

HumanEval is OpenAI's, under the MIT licence. Only the problems whose docstring examples run are asked, with
those examples as public tests, in a fixed shuffled order. The model is LANGCODE_MODEL, and its code runs in a
sandbox.
"""

import argparse
import random

from langcode.evals import Results, evaluate, read_dataset
from langcode.jupyter import Sandbox
from langcode.models import OpenAIModel

OTHERS = ["single", "feedback", "resample"]


def compare(results):
    """Print how the agent's default ("full") does against each other strategy, on the trials that all have finished."""
    passed = results.to_dataframe().pivot(index=["id", "trial"], columns="strategy", values="hidden_tests")
    passed = passed.reindex(columns=["full", *OTHERS]).dropna()
    print(f"\nOf {len(passed)} trials, full solves {passed.full.sum():g}.")
    for other in OTHERS:
        gain, solved = passed.full - passed[other], passed[other].sum()
        ratio = f"{passed.full.sum() / solved:.2f} times" if solved else "against"
        print(f"{ratio} {other}'s {solved:g}: it wins {(gain > 0).sum()} and loses {(gain < 0).sum()}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("dataset", nargs="?")
    source.add_argument(
        "--show", metavar="FILE", help="print the figures of a run, even one that is going on"
    )
    parser.add_argument("--out", default="humaneval.results.jsonl", help="the results, which a run resumes")
    parser.add_argument("--limit", type=int, help="consider only the first problems that have examples")
    parser.add_argument("--trials", type=int, default=1, help="how many times each problem is asked")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--chart", help="write a bar chart")
    arguments = parser.parse_args()
    if arguments.show:
        results = Results.load(arguments.show)
    else:
        questions = [question for question in read_dataset(arguments.dataset) if question.tests]
        random.Random(0).shuffle(questions)
        results = evaluate(
            questions[: arguments.limit],
            OpenAIModel(temperature=0.7, max_tokens=300, timeout=3_600_000),
            strategies=[*OTHERS, "full"],
            trials=arguments.trials,
            only_verified=True,
            reply_format="fenced",
            timeout=10_000,
            out=arguments.out,
            concurrency=arguments.concurrency,
            kernel={"sandbox": Sandbox()},
        )
    print(results)
    if len(results):
        compare(results)
    if arguments.chart:
        results.plot(arguments.chart)


if __name__ == "__main__":
    main()
