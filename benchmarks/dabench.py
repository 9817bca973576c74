"""How often `chat(returns=...)` computes the right values from a table, and how often it is silently wrong.

python benchmarks/dabench.py FOLDER [--hard] [--candidates N] [--out FILE] [--limit N] [--report FILE]
python benchmarks/dabench.py --show FILE [--report FILE]

The questions are the easy and medium ones of InfiAgent-DABench (Hu et al., 2024; CC BY-NC 4.0), which is not
part of this project. `--hard` asks the hard ones instead, which are held out: do not read their transcripts. FOLDER
has `tables/`, and `questions.jsonl` with the benchmark's fields and each question's `answers` as an object. They are
asked in a fixed shuffled order, so that a run which is cut short is still a fair sample. The model is
LANGCODE_MODEL, and its code runs in a sandbox.
"""

import argparse
import json
import random
import re
from pathlib import Path

from typing_extensions import TypedDict

from langcode.evals import Question, Results, evaluate
from langcode.jupyter import Sandbox
from langcode.models import as_model

# The benchmark asks for prose that holds `@name[value]`. Here each name is a field of the returned value.
FIELD = re.compile(r"@(\w+)\[([^\]]*)\]")


def typed(answer):
    """Return the type and the value that an answer stands for, since the benchmark writes every answer as text."""
    if answer.lower() in ("true", "false"):
        return bool, answer.lower() == "true"
    if not answer:
        return list[float | str], []
    if "," in answer:
        kinds, values = zip(*map(typed, answer.split(",")), strict=True)
        return (list[float], list(values)) if set(kinds) == {float} else (list[str], answer.split(","))
    try:
        return float, float(answer)
    except ValueError:
        return str, answer


def as_question(record, folder):
    answers = {name: typed(answer) for name, answer in record["answers"].items()}
    # Some questions ask for more values than the benchmark checks.
    fields = {name: float | bool | str for name, _ in FIELD.findall(record["format"])}
    fields |= {name: kind for name, (kind, _) in answers.items()}
    wanted = FIELD.sub(r"\1 (\2)", record["format"]).removeprefix("{").strip()
    parts = [
        f"The data is in {record['file_name']}.",
        record["question"],
        record["constraints"],
        f"Give: {wanted}",
    ]
    return Question(
        "\n".join(parts),
        id=str(record["id"]),
        input_files=[folder / "tables" / record["file_name"]],
        expected_value={name: value for name, (_, value) in answers.items()},
        returns=TypedDict("Answer", fields),
    )


def read_questions(folder, hard):
    records = map(json.loads, (folder / "questions.jsonl").read_text("utf-8").splitlines())
    questions = [as_question(record, folder) for record in records if (record["level"] == "hard") == hard]
    random.Random(0).shuffle(questions)
    return questions


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    source = parser.add_mutually_exclusive_group(required=True)
    source.add_argument("folder", type=Path, nargs="?")
    source.add_argument(
        "--show", metavar="FILE", help="print the figures of a run, even one that is going on"
    )
    parser.add_argument("--hard", action="store_true", help="ask the hard questions")
    parser.add_argument("--candidates", type=int, default=1, help="how many answers vote on each value")
    parser.add_argument("--out", default="dabench.results.jsonl", help="the results, which a run resumes")
    parser.add_argument("--limit", type=int, help="ask only the first questions")
    parser.add_argument("--concurrency", type=int, default=4)
    parser.add_argument("--report", help="write an HTML report")
    arguments = parser.parse_args()

    async def chat(task):
        return await task.agent(candidates=arguments.candidates).achat(task.question, returns=task.returns)

    if arguments.show:
        results = Results.load(arguments.show)
    else:
        results = evaluate(
            read_questions(arguments.folder, arguments.hard)[: arguments.limit],
            as_model(None, temperature=0, seed=0, max_tokens=500, timeout=3_600_000),
            strategies={"chat" if arguments.candidates == 1 else f"{arguments.candidates} candidates": chat},
            max_cells=5,
            reply_format="fenced",
            timeout=120_000,
            out=arguments.out,
            concurrency=arguments.concurrency,
            kernel={"sandbox": Sandbox()},
        )
    print(results)
    if arguments.report:
        results.to_html(arguments.report)


if __name__ == "__main__":
    main()
