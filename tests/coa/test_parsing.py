import json
from decimal import Decimal

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from langcode.coa import Step, parse_plan
from langcode.coa._parser import Scanner
from tests.coa.kit import TOOLS, collect, run

SETUP = '[FUNC echo(7) = y1] [FUNC echo("Oslo") = y2] [FUNC echo({"a": [1, 2]}) = y3] '


def given_to_tool(arguments):
    reply = run(f"{SETUP}[FUNC collect({arguments}) = y4]")
    assert reply.problems == []
    return reply.calls[-1].result


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ('"f(x) [a] (b"', "f(x) [a] (b"),
        ('"tricky ) = y]"', "tricky ) = y]"),
        ('"[FUNC add(1, 2) = z]"', "[FUNC add(1, 2) = z]"),
        ('"Paris, France"', "Paris, France"),
        ("'Uber'", "Uber"),
        ('"Uber\'s 1,000 # cars"', "Uber's 1,000 # cars"),
        (r'"say \"hi\""', 'say "hi"'),
        (r'"C:\data\\"', "C:\\data\\"),
        (r'"a\/b \ud83d\ude00 \u00e9"', "a/b \N{GRINNING FACE} é"),
        ('"""two\n"lines" here"""', 'two\n"lines" here'),
        ('""', ""),
        ("[1, 2]", [1, 2]),
        ("[1]", [1]),
        ('{"a": 1}', {"a": 1}),
        ("(1, 2.5, -3e2, 1_000)", (1, 2.5, -300.0, 1000)),
        ("{1, 2}", {1, 2}),
        ("[True, None, true, false, null]", [True, None, True, False, None]),
        ("\n  [1,\n   2],\n", [1, 2]),
        ("y1", 7),
        ("'y1'", 7),
        ('"y1"', 7),
        ("{y1}", 7),
        ('"{y1}"', "7"),
        ('r"y1 and y9 \\d"', "y1 and y9 \\d"),
        ('u"in y2"', "in Oslo"),
        ("y1 * 2", 14),
        ("-(y1 + 1) ** 2 / 4 // 1 % 5", 4.0),
        ('[y1, {"city": y2}, [y1 - 1]]', [7, {"city": "Oslo"}, [6]]),
        ('"Where is y2? Ask on day1 or y1st."', "Where is Oslo? Ask on day1 or y1st."),
        ('f"{y1 + 1} in {y2}"', "8 in Oslo"),
        ('"to " + y2', "to Oslo"),
        ('y3["a"][-1]', 2),
    ],
)
def test_an_argument_reaches_the_tool_as_its_value(source, value):
    (got,), _ = given_to_tool(source)
    assert (type(got), got) == (type(value), value)


def test_keywords_and_tight_commas():
    assert given_to_tool("100,200,y1=y1,b=2") == ((100, 200), {"y1": 7, "b": 2})
    assert given_to_tool("") == ((), {})


@pytest.mark.parametrize(
    "call",
    [
        "[FUNC add(3,2)=y1]",
        "[ FUNC  add ( 3 , 2 )  =  y1 ]",
        "[func add(3, 2) = y1]",
        "[FUNC: add(3, 2) = y1]",
        "[FUNC\nadd(\n3,\r\n2\n) = y1]",
        "[FUNC add(a=3, b=2) = y1]",
        '[FUNC add("3", "2") = y1]',
    ],
)
def test_spellings_of_one_call(call):
    assert (
        run(f"It's [1] (see [FUNCTION]) {call}[FUNC add(y1, 1)=y2].").answer
        == "It's [1] (see [FUNCTION]) 56."
    )


@pytest.mark.parametrize(
    ("plan", "message"),
    [
        ("[FUNC add(1,000, 5) = y1]", "1,000 is ambiguous"),
        ("[FUNC add(1,000) = y1]", "1,000 is ambiguous"),
        ("[FUNC add(5,1,000) = y1]", "is ambiguous"),
        ("[FUNC echo([1,500, 2,300]) = y1]", "1,500 is ambiguous"),
        ("[FUNC add(multiply(1, 2), 3) = y1]", "Calls cannot nest"),
        ("[FUNC add([FUNC add(1, 2) = y1], 3) = y2]", "calls cannot nest"),
        ("[FUNC add(y7, 1) = y1]", "No call defines y7"),
        ("[FUNC echo(Paris) = y1]", "No call defines Paris. If it is meant as text, put it in quotes"),
        ('[FUNC echo("about y7") = y1]', "No call defines y7. If it is meant as text, use a raw string"),
        ("[FUNC add(1, 2) = y1] so y2", "The text uses y2, but no call defines it"),
        ("[FUNC add(y1, 1) = y1]", "cycle: y1 needs y1"),
        ("[FUNC echo(y2) = y1] [FUNC echo(y1) = y2]", "cycle: y1 needs y2 needs y1"),
        ("[FUNC echo(1) = y1] [FUNC echo(2) = y1]", "[FUNC echo(2) = y1]: y1 is already defined"),
        ("[FUNC mul-tiply(1, 2) = y1]", "no function mul-tiply. Did you mean multiply?"),
        ("[FUNC add(1) = y1]", "missing a required argument: 'b'"),
        ('[FUNC add("x", 1) = y1]', "a: Input should be a valid integer"),
        ("[FUNC add(a=1, a=2) = y1]", "keyword"),
        ("[FUNC add(**{'a': 1}) = y1]", "by its name"),
        ("[FUNC add(1, 2) = 3]", "must end in a new placeholder"),
        ("[FUNC add(1, 2)]", "must end in a new placeholder"),
        ("[FUNC add(1, 2) = y1", "not closed"),
        ("[FUNC 1 + 2 = y1]", "names no function"),
        ("[FUNC add(1, 2) * (3) = y1]", "one call and nothing else"),
        ("[FUNC echo('Uber's growth') = y1]\nmore", "string is not closed"),
        ("[FUNC echo(5 apples) = y1]", "cannot be read"),
        ("[FUNC add(1, 2 #3) = y1]", "# is allowed only inside quotes"),
        ("[FUNC echo(2 ^ 3) = y1]", "2 ^ 3 is not allowed"),
        ("[FUNC echo(1 / 0) = y1]", "ZeroDivisionError"),
        ('[FUNC echo("5" * 2) = y1]', 'Arithmetic needs numbers, and "5" is not one'),
        ("[FUNC echo([1][3]) = y1]", "no item 3"),
        ("[FUNC echo(9 ** 9 ** 9) = y1]", "more than 10,000 bits"),
        ("[FUNC echo(2 ** 9000 * 2 ** 9000) = y1]", "more than 10,000 bits"),
        pytest.param(f"[FUNC echo({'[' * 150}{']' * 150}) = y1]", "nest more than 100", id="lists"),
        pytest.param(f"[FUNC echo({'-' * 50_000}1) = y1]", "nest more than 100", id="signs"),
        pytest.param(f"[FUNC echo({'1+' * 30_000}1) = y1]", "nest more than 100", id="sums"),
        pytest.param(f"[FUNC echo('{'x' * 100_000}') = y1]", "longer than 100,000", id="long"),
        (" \n", "The plan is empty"),
    ],
)
def test_a_bad_plan_gets_a_precise_error(plan, message):
    reply = run(plan)
    assert not reply.success
    assert message in reply.problems[0]
    assert message in reply.answer


@pytest.mark.parametrize(
    "source",
    [
        "open({path}, 'w')",
        "f\"{{open({path}, 'w')}}\"",
        "[open({path}, 'w') for _ in [1]]",
        "(1).__class__",
        "lambda: 1",
        "(z := 1)",
    ],
)
def test_arguments_are_never_run(source, tmp_path):
    reply = run(f"[FUNC echo({source.format(path=repr(str(tmp_path / 'made')))}) = y1]")
    assert (reply.calls[0].status, reply.calls[0].args) == ("failed", ())
    assert list(tmp_path.iterdir()) == []


def test_text_that_doubles_at_each_step_is_stopped():
    plan = '[FUNC echo("ab") = y0]' + "".join(f'[FUNC echo("y{n} y{n}") = y{n + 1}]' for n in range(60))
    assert "more than 10,000,000 characters" in run(plan).problems[0]


def test_results_keep_their_types():
    def price():
        return Decimal("0.10")

    assert run("[FUNC price() = y1] [FUNC echo(y1 * 3) = y2]", tools=[*TOOLS, price]).calls[
        1
    ].result == Decimal("0.30")


def test_a_quoted_placeholder_is_text_for_a_tool_that_asks_for_text():
    def shout(text: str):
        return f"{text}!"

    assert run('[FUNC echo(5) = y1] [FUNC shout("y1") = y2]', tools=[*TOOLS, shout]).calls[1].result == "5!"


def test_filling_replaces_whole_names_once():
    reply = run('[FUNC echo(101) = y1] [FUNC add(y1, 9) = y10] [FUNC echo(r"y1") = y2] day1: y1, y10, y2.')
    assert reply.filled_plan == (
        '[FUNC echo(101) = 101] [FUNC add(101, 9) = 110] [FUNC echo(r"y1") = "y1"] day1: 101, 110, y1.'
    )


def test_a_placeholder_that_is_a_word_leaves_that_word_alone():
    reply = run(
        '[FUNC echo("Oslo") = city] [FUNC collect(city, "the city {city} {x}") = y1] The city is {city}.'
    )
    assert reply.calls[1].args == ("Oslo", "the city Oslo {x}")
    assert 'collect("Oslo", "the city Oslo {x}")' in reply.filled_plan
    assert reply.answer.endswith("The city is Oslo.")


def test_other_numbered_names_count_once_they_are_defined():
    reply = run('[FUNC echo(2) = z1] [FUNC collect("z1", "z1 in Q3") = total_2] So z1, in Q3.')
    assert reply.calls[1].args == (2, "2 in Q3")
    assert reply.answer.endswith("So 2, in Q3.")


def test_a_tools_output_is_never_read_as_plan():
    def page():
        return "y2 [FUNC fail() = y3]"

    reply = run('[FUNC page() = y1] [FUNC echo("got y1") = y2]', tools=[*TOOLS, page])
    assert [call.result for call in reply.calls] == [page(), f"got {page()}"]
    assert reply.success


def test_steps_say_where_they_stand():
    assert parse_plan("So [FUNC add(1, 2) = y1].") == [Step("add", "1, 2", "y1", 3, 24)]


PIECES = [
    "[FUNC ",
    "[FUNC echo(",
    "add(",
    ") = y1]",
    ") = y2]",
    "y1",
    "y2",
    '"""',
    "'''",
    "r",
    "f",
    "**",
    " ",
]
soup = st.lists(st.sampled_from([*PIECES, *"[](){}\"'\\\n,=:.#-+*/019\0é"]), max_size=30).map("".join)
texts = st.text(st.characters(exclude_characters="y", exclude_categories=["Cs"]), max_size=12)
data = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(allow_nan=False, allow_infinity=False) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=6,
)


@settings(max_examples=300)
@given(soup, st.integers(1, 7))
def test_how_a_plan_is_cut_into_pieces_changes_nothing(plan, size):
    scanner = Scanner()
    steps = [step for start in range(0, len(plan), size) for step in scanner.feed(plan[start : start + size])]
    assert steps + scanner.close() == parse_plan(plan)
    edges = [edge for step in parse_plan(plan) for edge in (step.start, step.end)]
    assert edges == sorted(edges)


@settings(max_examples=300)
@given(soup, soup)
def test_any_text_ends_in_an_answer_or_a_stated_problem(arguments, rest):
    reply = run(f"[FUNC collect({arguments}) = y1]{rest}")
    assert reply.calls
    assert all(call.status == "ok" or (call.error and reply.problems) for call in reply.calls)


@given(st.lists(data, max_size=3), st.sampled_from([repr, json.dumps]))
def test_any_literal_comes_through_unchanged(values, write):
    reply = run(f"[FUNC collect({', '.join(map(write, values))}) = y1]", tools=[collect])
    assert repr(reply.calls[0].args) == repr(tuple(values))
