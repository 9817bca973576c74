"""Scopes, calls from outside, and the limits of a turn."""

import threading

import pytest

from langcode.errors import AutogramError, ModelError, UsageError
from tests.autograms.support import FIBONACCI, built, compiled, final_variables, say, sent, talk


def test_fibonacci(capsys):
    autogram, _ = compiled(FIBONACCI)
    assert [autogram.apply_fn("fibonacci", [7]), autogram.apply_fn("fibonacci()", kwargs={"n": 2})] == [8, 1]
    assert autogram.apply_fn("fibonacci", [0]) is None
    assert capsys.readouterr().out == "The sequence starts at 1.\n"
    with pytest.raises(UsageError, match="only defines functions"):
        autogram.reply()


def test_functions_are_hoisted():
    assert final_variables("a = f(g(1), n=g(2))\ndef f(m, n): return m * n\ndef g(n): return n + 1") == {
        "a": 6
    }


SCOPED = """
    {decorator}
    def helper(n):
        made = n
        exec_node(action="append_prompt", instruction="INNER")
        exec_node(action="thought", instruction="[?{{top=$top }}?{{mine=$mine }}n=$n]")
        return n
    def caller():
        mine, n = 2, 3
        exec_node(action="set_prompt", instruction="OUTER")
        exec_node(action="thought_exact", instruction="EARLIER")
        result = helper(4)
        exec_node(action="chat", instruction="[?{{made=$made }}n=$n result=$result")
    top = 1
    caller()
"""


@pytest.mark.parametrize(
    ("decorator", "inside", "inherits", "after"),
    [
        ("", "top=1 n=4", False, "n=3 result=4"),
        ("@local_function", "n=4", False, "n=3 result=4"),
        ("@function", "top=1 mine=2 n=4", True, "n=3 result=4"),
        ("@global_function()", "top=1 mine=2 n=4", True, "made=4 n=4 result=4"),
    ],
)
def test_scopes(decorator, inside, inherits, after):
    source = SCOPED.format(decorator=decorator)
    autogram, model = compiled(source, ["THOUGHT", "ok"])
    autogram.reply()
    callee, caller = str(sent(model, 0)), str(sent(model, 1))
    assert f"[{inside}]" in callee
    assert ("OUTER" in callee, "EARLIER" in callee) == (inherits, inherits)
    assert f"[{after}" in caller
    assert ("INNER" in caller, "THOUGHT" in caller) == ("global" in decorator,) * 2


def test_a_local_function_still_sees_imports_classes_and_functions():
    source = """
        import json
        class A: n = 1
        def g(): return 2
        @local_function
        def f(): return json.dumps([A.n, g()])
        a = f()
    """
    assert final_variables(source)["a"] == "[1, 2]"


def test_a_global_function_recurses_inside_its_own_loop():
    source = """
        @global_function
        def walk(tree):
            for item in tree:
                if isinstance(item, list): walk(item)
                else: found += [item]
        found = []
        walk([1, [2, [3], 4], 5])
    """
    assert final_variables(source)["found"] == [1, 2, 3, 4, 5]


def test_a_reply_that_a_function_consumes_stays_in_the_callers_history():
    source = f"""
        def think(): exec_node(action="thought", instruction="x")
        def interview():
            {say("inner question")}
            think()
        {say("outer question")}
        verdict = think()
        interview()
        exec_node(action="chat", instruction="$verdict")
    """
    autogram, model = compiled(
        source, ["VERDICT", "hm", "ok"], instruction_template="<last_response>|<instruction>"
    )
    talk(autogram, "FIRST", "SECOND")
    assert "User: FIRST" in sent(model, 0)[0]
    assert sent(model)[1:] == ["outer question", "FIRST\n\nUser: SECOND|VERDICT\n\nAgent's reply:"]


def test_functions_written_node_by_node():
    nodes = [
        ("split(n, by=2)", "python_function", "divmod(n, by)", "return"),
        ("pair(a)", "local_function", "q, r = split(a, by=max(1, 3))", "return [q, r]"),
        ("begin", "function", "result = pair(7)", "tell"),
        ("tell", "chat_exact", "$result", "quit"),
    ]
    autogram, _ = built(nodes)
    assert (autogram.reply()[0], autogram.apply_fn("split", [7])) == ("[2, 1]", (3, 1))


def test_the_first_node_is_the_start_even_if_a_function_leads_back_to_it():
    nodes = [
        ("hub", "chat_exact", "hub", "call"),
        ("call", "function", "f()", "quit"),
        ("f()", "transition", "", "hub"),
    ]
    assert talk(built(nodes)[0], "")[0] == ["hub", "hub"]


def test_required_revisit_counts_from_the_last_call():
    nodes = [
        ("call", "function", "r = f()", "tell", {"required_revisit": ["x.2"]}),
        ("tell", "chat_exact", "[?{$r}]", "x.n"),
        *[(f"x.{n}", "transition", "", "call") for n in (1, 2, 3)],
        ("f()", "transition", "", "return 'ran'"),
    ]
    assert talk(built(nodes)[0], *"abc")[0] == ["[]", "[]", "[ran]", "[]"]


def test_apply_fn_runs_the_top_level_only_for_a_function_that_needs_it(capsys):
    source = f"""
        import json
        RATE = 3
        print("top")
        if __name__ == "__main__": print("main")
        {say("hello")}
        def alone(n): return n
        def price(n): return json.dumps(n * RATE)
        def outer(n): return price(n)
    """
    autogram, _ = compiled(source)
    assert (autogram.apply_fn("alone", [1]), capsys.readouterr().out) == (1, "")
    assert (autogram.apply_fn("outer", [2]), capsys.readouterr().out) == ("6", "top\n")


def test_apply_fn_on_a_conversation_and_after_a_failure():
    source = f"""
        def bump(by):
            count += 10 // by
            return count
        count = 1
        said = {say("hello")}
        {say("$said $count")}
    """
    autogram, _ = compiled(source)
    _, memory = autogram.reply()
    with pytest.raises(AutogramError, match=r"line 3, .*ZeroDivisionError"):
        autogram.apply_fn("bump", [0], memory, function_type="global")
    assert autogram.apply_fn("bump", [5], memory, function_type="function") == 3
    assert autogram.apply_fn("bump", [2], memory, function_type="global") == 6
    assert autogram.reply("", memory)[0] == "hello 6"


def test_plain_python_may_call_a_function_that_thinks_but_not_one_that_chats():
    source = f"""
        def rate(x): return int(exec_node(action="thought", instruction="$x"))
        def ask(x): {say("?")}
        best = max("ab", key=rate)
    """
    assert final_variables(source, ["1", "2"]) == {"best": "b"}
    with pytest.raises(AutogramError, match=r"line 3, .*a chat node waits for the user"):
        final_variables(source.replace("key=rate", "key=ask"))
    with pytest.raises(AutogramError, match="apply_fn"):
        compiled(source)[0].apply_fn("ask", [1])


def test_an_error_names_its_file_line_and_callers(tmp_path):
    path = tmp_path / "bad.py"
    path.write_text("def f(n):\n    if 1 / n:\n        pass\n\nf(0)\n")
    with pytest.raises(
        AutogramError, match=r"bad\.py, line 2, .*called from line 5\): ZeroDivisionError"
    ) as info:
        compiled(path)[0].reply()
    assert isinstance(info.value.__cause__, ZeroDivisionError)


def test_a_program_can_handle_a_models_failure():
    nodes = [
        ("a", "chat", "x", "quit", {"on_error": "sorry"}),
        ("sorry", "chat_exact", "$_last_error", "quit"),
    ]
    assert built(nodes, [ModelError("down")])[0].reply()[0] == "down"


@pytest.mark.parametrize(
    "source",
    [
        "while True: pass",
        "while True:\n try: a = f()\n except BaseException: pass\ndef f(): return 1",
        "def f():\n while True: pass\nclass A:\n try: f()\n except BaseException: pass",
    ],
)
def test_the_limit_of_steps_cannot_be_caught(source):
    with pytest.raises(AutogramError, match=r"line \d.*1,000 steps \(max_steps\)"):
        final_variables(source, max_steps=1000)


def test_a_halted_turn_leaves_its_with_statements():
    lock = threading.Lock()
    with pytest.raises(AutogramError, match="max_steps"):
        final_variables("with lock:\n while True: pass", max_steps=99, python_modules={"lock": lock})
    assert not lock.locked()


def test_the_limit_of_model_calls():
    with pytest.raises(AutogramError, match=r"3 model calls \(max_model_calls\)"):
        final_variables(
            "while True: exec_node(action='thought', instruction='x')", ["a"] * 4, max_model_calls=3
        )


def test_call_depth_is_the_configs_and_not_pythons():
    autogram, _ = compiled("def down(n): return n and 1 + down(n - 1)")
    assert autogram.apply_fn("down", [9_999]) == 9_999
    with pytest.raises(AutogramError, match=r"10,000 deep \(max_call_depth\)"):
        autogram.apply_fn("down", [10_000])
