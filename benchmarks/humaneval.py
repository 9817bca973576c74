"""Whether the agent solves more problems in three model calls than plain feedback or resampling does.

python benchmarks/humaneval.py HumanEval.jsonl.gz [--held-out] [--out FILE] [--limit N] [--trials N] [--chart FILE]
python benchmarks/humaneval.py --show FILE [--chart FILE]

HumanEval is OpenAI's, under the MIT licence. Only the problems whose docstring examples run are asked, with
those examples as public tests, in a fixed shuffled order. The model is LANGCODE_MODEL, and its code runs in a
sandbox.

`--held-out` asks the other 96 problems, each with one assert of its hidden tests as the public test, and compares
three calls with one. Do not read their transcripts.
"""

import argparse
import ast
import dataclasses
import random

from langcode.evals import Results, evaluate, read_dataset
from langcode.jupyter import Sandbox
from langcode.models import as_model

OTHERS = ["single", "feedback", "resample"]
WRONG_EXAMPLES = {"HumanEval/47"}
"""Its docstring's examples run, but its own reference answer fails them."""
ROUND_TRIPS = {
    "HumanEval/38": "assert decode_cyclic(encode_cyclic('abcdefgh')) == 'abcdefgh'",
    "HumanEval/50": "assert decode_shift(encode_shift('abcxyz')) == 'abcxyz'",
}
"""The hidden tests of these draw random inputs, so no assert of theirs stands alone."""


def first_assert(question):
    """Return the first assert of the hidden tests that calls the function and needs no other variable."""
    if question.id in ROUND_TRIPS:
        return ROUND_TRIPS[question.id]
    *definitions, call = ast.parse(question.hidden_tests).body
    check = next(each for each in definitions if getattr(each, "name", "") == "check")
    for test in (each.test for each in check.body if isinstance(each, ast.Assert)):
        names = {node.id for node in ast.walk(test) if isinstance(node, ast.Name)}
        if names - {"abs", "set", "tuple"} == {"candidate"}:
            return f"assert {ast.unparse(test)}".replace("candidate(", f"{call.value.args[0].id}(")
    raise ValueError(f"{question.id} has no assert that stands alone.")


def read_questions(path, held_out):
    questions = read_dataset(path)
    if held_out:
        others = [each for each in questions if not each.tests or each.id in WRONG_EXAMPLES]
        questions = [dataclasses.replace(each, tests=first_assert(each)) for each in others]
    questions = [each for each in questions if each.tests]
    random.Random(0).shuffle(questions)
    return questions


def compare(results):
    """Print how the agent's default ("full") does against each other strategy, on the trials that all have finished."""
    passed = results.to_dataframe().pivot(index=["id", "trial"], columns="strategy", values="hidden_tests")
    others = [each for each in OTHERS if each in passed]
    passed = passed.reindex(columns=["full", *others]).dropna()
    print(f"\nOf {len(passed)} trials, full solves {passed.full.sum():g}.")
    for other in others:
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
    parser.add_argument("--held-out", action="store_true", help="ask the problems that have no examples")
    parser.add_argument("--out", default="humaneval.results.jsonl", help="the results, which a run resumes")
    parser.add_argument("--limit", type=int, help="consider only the first problems that have examples")
    parser.add_argument("--trials", type=int, default=1, help="how many times each problem is asked")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--chart", help="write a bar chart")
    arguments = parser.parse_args()
    if arguments.show:
        results = Results.load(arguments.show)
    else:
        results = evaluate(
            read_questions(arguments.dataset, arguments.held_out)[: arguments.limit],
            as_model(None, temperature=0, seed=0, max_tokens=300, timeout=3_600_000),
            strategies=["single", "full"] if arguments.held_out else [*OTHERS, "full"],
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
