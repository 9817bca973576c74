"""Assignment, `$name` and `?{...}`. A value that is inserted stays text."""

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from langcode.errors import AutogramError
from tests.autograms.support import compiled, final_variables, say, sent, talk


@pytest.mark.parametrize(
    "statement",
    [
        """exec_node(action="python_function", instruction="str1='hello'")""",
        """str1 = exec_node(action="python_function", instruction="'hello'")""",
        "str1 = 'hello'",
    ],
)
def test_the_three_forms_of_assignment(statement):
    source = f"""
        {statement}
        exec_node(action="python_function", instruction="str2=str1+'goodbye'")
        exec_node(action="python_function", instruction="str3='$str1' + 'goodbye'")
        exec_node(action="chat", instruction="say $str1 to the user")
    """
    autogram, model = compiled(source, ["Hello!"])
    variables = autogram.reply()[1].get_variable_dict()
    assert variables == {"str1": "hello", "str2": "hellogoodbye", "str3": "hellogoodbye"}
    assert "say hello to the user" in sent(model)[0]


@pytest.mark.parametrize(
    ("instruction", "text"),
    [
        ("Solve 2x + 1 = 5 please", "Solve 2x + 1 = 5 please"),
        (r"x \= 5", "x = 5"),
        ("x == 5", "x == 5"),
        ("kept = this", "this"),
        ("$n apples, $n.5, $zero", "3 apples, 3.5, 0"),
        (r"$5, \$n, \?{a\}, {b} and 9$", "$5, $n, ?{a}, {b} and 9$"),
        ("a?{ $n}?{ $nothing}?{ $unset}?{ $n?{ $unset}!}", "a 3 3!"),
        ("?{$id}?{$math}?{$input}.", "."),
        ("$tricky", "$n ?{$unset} x="),
    ],
)
def test_prose(instruction, text):
    source = f"n, zero, nothing, tricky = 3, 0, None, '$n ?{{$unset}} x='\n{say('first')}\n{say(instruction)}"
    assert talk(compiled(source)[0], "hi")[0][1] == text


@pytest.mark.parametrize("name", ["unset", "nothing", "sum"])
def test_a_variable_without_a_value_is_named(name):
    with pytest.raises(AutogramError, match=rf"line 2, .*\${name} is not defined"):
        compiled(f"nothing = None\n{say(f'${name}')}")[0].reply()


LITERALS = [
    "'<' \"\"'$v''>'",
    "'<$v>'",
    '"<$v>"',
    "'''<$v>'''",
    '"""<$v>"""',
    "r'<$v>'",
    "f'<{\"\"}$v>'",
    "'<' \"$v\" '>'",
]
INSERTING = "def f(v):\n" + "".join(
    f" r{n} = exec_node(action='python_function', instruction={literal!r})\n"
    for n, literal in enumerate(LITERALS)
)


@pytest.fixture(scope="module")
def inserting():
    return compiled(f"{INSERTING} return {{{', '.join(f'r{n}' for n in range(len(LITERALS)))}}}")[0]


@given(value=st.text(st.sampled_from("'\"\\{}$?\n\r\0\x1a#v é\ud800")))
@example(value="' + str(1 / 0) + '")
@example(value="{1 / 0}")
@example(value="")
def test_any_value_goes_into_any_string_literal(inserting, value):
    assert inserting.apply_fn("f", [value]) == {f"<{value}>"}


@pytest.mark.parametrize(
    ("instruction", "value"),
    [
        (r"'\$v costs \$5 or $ 6'", "$v costs $5 or $ 6"),
        (r"'C:\\$v'", "C:\\é"),
        (r"r'\$\d $v'", r"\$\d é"),
        ("b'$v'", "é".encode()),
        ("'a?{ $unset}?{ $v}'  # $v's comment", "a é"),
        ("'{} $v'.format(1)", "1 é"),
    ],
)
def test_literals(instruction, value):
    assert (
        final_variables(f"v = 'é'\nr = exec_node(action='python_function', instruction={instruction!r})")["r"]
        == value
    )


def test_splicing_code_needs_permission():
    source = """
        def double(n): return 2 * n
        op, name = "*", "double"
        a = exec_node(action="python_function", instruction="6 $op len('$op$op')")
        b = exec_node(action="function", instruction="$name(4)")
    """
    with pytest.raises(AutogramError, match=r"line 4, .*\$op outside a string.*allow_code_injection=True"):
        compiled(source)
    variables = final_variables(source, allow_code_injection=True)
    assert (variables["a"], variables["b"]) == (12, 8)


@pytest.mark.parametrize("instruction", ["f'{$v}'", "f'{1:$v}'", "f'{len(\"$v\")}'"])
def test_a_variable_cannot_reach_the_code_of_an_f_string(instruction):
    with pytest.raises(AutogramError, match=r"line 1, .*without its \$"):
        compiled(f"exec_node(action='python_function', instruction={instruction!r})")


def test_a_comprehensions_variable_reaches_an_instruction():
    source = "x = 0\nr = [exec_node(action='thought_exact', instruction='is $x') for x in 'ab']"
    assert final_variables(source) == {"x": 0, "r": ["is a", "is b"]}
