"""A mistake is an error before anything runs, and the error has its line."""

import inspect
import sys

import pytest

import langcode.autograms
from langcode.autograms import Autogram, AutogramConfig, exec_node, read_autogram
from langcode.errors import AutogramError, DataError, UsageError
from tests.autograms.support import built, compiled, final_variables, say

GO = "exec_node(action='transition', {})".format

SOURCES = [
    (GO("transitions=['in']") + "\nfor i in range(5):\n " + GO("name='in'"), 1,
     "into a loop, where 'in' is .line 3"),
    (GO("transitions=['in']") + "\nwhile x:\n " + GO("name='in'"), 1, "into a loop"),
    ("while x:\n " + GO("name='in'") + "\nwhile x:\n " + GO("transitions=['in']"), 4, "into a loop"),
    ("while x:\n " + GO("condition_interjection='x'"), 2, "into a loop"),
    (GO("transitions=['in']") + "\ndef f():\n " + GO("name='in'"), 1, "into the function f"),
    (GO("name='out'") + "\ndef f():\n " + GO("transitions=['out']"), 3, "leave the function f"),
    ("try:\n " + GO("transitions=['quit']") + "\nfinally: pass", 2, "`finally`"),
    ("\n" + GO("name='end'") + "\n" + GO("transitions=['ned']"), 3, "no node 'ned'. Did you mean 'end'"),
    (GO("transitions=['return']"), 1, "outside a function"),
    (GO("name='a'") + "\n" + GO("name='a'"), 2, "already taken .line 1"),
    (GO("name='quit'"), 1, "special transition"),
    (GO("name='f(a)'"), 1, "Write it with def"),
    (GO("instructions='x'"), 1, "no field 'instructions'. Did you mean 'instruction'"),
    (GO("block='x'"), 1, "the compiler sets block"),
    (GO("transition_context='many'"), 1, "transition_context cannot be 'many'"),
    (GO("transitions=['next', 'quit']"), 1, "need a transition_question"),
    (GO("transitions=['next', 'quit'], transition_question='?', transition_choices=['a']"), 1, "each"),
    (GO("transitions=['x.*']") + "\n" + GO("name='x.a'") + "\n" + GO("name='x.c'"), 1, "without a gap"),
    (GO("boolean_condition='x'"), 1, "belongs on a target"),
    (GO("blocking_states=['nowhere']"), 1, "no node 'nowhere'"),
    ("exec_node(action='caht')", 1, "Did you mean 'chat'"),
    ("exec_node(instruction='x')", 1, "needs an action"),
    ("exec_node('chat')", 1, "keywords only"),
    ("exec_node(action='chat',\n instruction='say ' + str1 + ' to the user')", 2, r"compiled.*\$name"),
    ("exec_node(action='chat', instruction=f'say {x}')", 1, r"compiled.*\$name"),
    ("exec_node(action='chat', instruction='$ 5')", 1, "followed by a space"),
    ("exec_node(action='chat', instruction='?{$x')", 1, "never closed"),
    ("exec_node(action='python_function', instruction='1 +')", 1, "`1 \\+` is not valid"),
    ("x = exec_node(action='python_function', instruction='a = 1; b = 2')", 1, "no value to assign"),
    ("exec_node(action='function', instruction='f(1)')", 1, "no autogram function 'f'"),
    ("exec_node(action='function', instruction='1')", 1, "a call is written"),
    ("x = 1\ny = (", 2, "not valid Python"),
    ("x = 1\nbreak", 2, "'break' outside loop"),
    ("x = $y", 1, "not valid Python"),
    (f"class A:\n def m(self):\n  {say('x')}", 3, "not in a class"),
    (f"def f():\n def g():\n  {say('x')}", 3, "nested function"),
    (f"def f():\n yield {say('x')}", 2, "generator"),
    ("node = exec_node", 1, "must be called"),
    (f"def ask(): {say('x')}\ndef f(): ask()\nany(f() for _ in 'ab')", 3, "waits for the user .line 1"),
    ("def f(): pass\ndef f(): pass", 1, "also the function on line 2"),
    ("def f(): pass\nf = 1", 2, "also the function on line 1"),
    ("if x:\n @function\n def f(): pass", 3, "top-level function"),
    ("def f():\n global x\n del x", 3, "cannot delete the global x"),
    ("def f():\n def g():\n  global x", 3, "`global` is not supported"),
    ("try:\n for i in x: pass\nexcept* ValueError: pass", 1, r"except\*.*not supported"),
    ("from . import x", 1, "relative"),
    ("from langcode.autograms import exec_node as node", 1, "cannot be renamed"),
    ("__1 = 2", 1, "belong to the compiler"),
    ("\nx = " + " + ".join(["f()"] * 600) + "\ndef f(): pass", 2, "too intricate"),
]  # fmt: skip


@pytest.mark.parametrize(("source", "line", "message"), SOURCES, ids=[message for *_, message in SOURCES])
def test_in_source(source, line, message):
    with pytest.raises(AutogramError, match=rf"^line {line}\b.*{message}"):
        compiled(source)


@pytest.mark.parametrize(
    ("nodes", "message"),
    [
        ([], "no nodes"),
        ([("a", "chat", "", [])], "needs a transition"),
        ([("", "chat", "", "quit")], "needs a name"),
        ([("a", "chat", "", "next")], "only for autograms written as Python"),
        ([("a", "chat", "", "b"), ("b", "chat", "", "return")], "node 'b': 'return' is outside"),
        ([("f(1)", "chat", "", "return")], "not valid"),
        ([("f()", "chat", "", "return 1 +")], "not valid"),
        (
            [(f"n{n}", "chat", "", "quit", {"condition_interjection": "x"}) for n in range(26)],
            "25 interjections",
        ),
    ],
)
def test_in_a_graph(nodes, message):
    with pytest.raises(AutogramError, match=message):
        built(nodes)[0].update()


def test_add_node_gives_its_own_line():
    autogram = Autogram()
    autogram.add_node(name="a", action="chat", transitions=["b"])
    line = sys._getframe().f_lineno - 1
    with pytest.raises(AutogramError, match=f"line {line}, node 'a': there is no node 'b'"):
        autogram.reply()
    autogram.add_node(name="b", action="chat", transitions=["quit"])
    autogram.update()


@pytest.mark.parametrize(
    ("config", "message"),
    [
        ({"python_imports": "import json"}, "is a list"),
        ({"python_imports": ["json"]}, "whole import statement"),
        ({"python_imports": ["import no_such_module"]}, "No module named"),
        ({"python_modules": [sys]}, "maps names"),
        ({"python_built_ins": ["lenn"]}, "'lenn'"),
        ({"max_steps": 0}, "at least 1"),
    ],
)
def test_in_the_config(config, message):
    with pytest.raises(UsageError, match=message):
        Autogram(AutogramConfig(**config))


@pytest.mark.parametrize(
    ("path", "message"), [("my folder/lost.py", "Cannot read"), ("book.xlsx", "CSV UTF-8")]
)
def test_a_path_is_not_taken_for_source(path, message):
    with pytest.raises(DataError, match=message):
        read_autogram(path)


def test_an_editors_import_is_harmless_and_a_real_call_explains_itself():
    assert final_variables("from langcode.autograms import exec_node, function\n" + GO("")) == {}
    with pytest.raises(AutogramError, match="read_autogram"):
        exec_node(action="chat")


def test_exports():
    names = [name for name, value in vars(langcode.autograms).items() if not inspect.ismodule(value)]
    assert sorted(name for name in names if name[0] != "_") == sorted(langcode.autograms.__all__)
