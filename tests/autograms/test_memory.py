"""Saving, resuming, and turns that fail."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

from langcode.autograms import MemoryObject
from langcode.errors import AutogramError, DataError, ModelError, UsageError
from tests.autograms.programs import PAUSE, through_json
from tests.autograms.support import compiled, say, sent, talk

FIXTURE = Path(__file__).parent / "fixtures" / "memory-v1.json"
SURVEY = f"""\
import datetime
class Sheet:
    def __init__(self):
        self.day, self.rows = datetime.date(2000, 1, 2), {{}}
def ask(topic, tries=2):
    for attempt in range(tries):
        {say("$topic $attempt?")}
    return _last_user_reply
sheet = Sheet()
for topic in ("tea", "cake"):
    sheet.rows[topic] = topic[0] + ask(topic)
summary = sheet.day.year, sheet.rows
{say("$summary")}
"""
SUMMARY = "(2000, {'tea': 't2', 'cake': 'c4'})"


class Cart:
    def __init__(self):
        self.items = []

    def __repr__(self):
        return f"Cart({self.items})"


def test_resumes_in_another_process_in_mid_loop_and_mid_call():
    texts, memory = talk(compiled(SURVEY)[0], "1", "2")
    script = (
        "import sys\nfrom langcode.autograms import MemoryObject, read_autogram\n"
        "autogram = read_autogram(sys.argv[1])\nmemory = MemoryObject.from_json(sys.stdin.read(), autogram)\n"
        "for reply in '34': print(autogram.reply(reply, memory)[0])"
    )
    other = subprocess.run(
        [sys.executable, "-c", script, SURVEY], input=memory.to_json(), capture_output=True, text=True
    )
    assert [texts[-1], *other.stdout.splitlines()] == ["cake 0?", "cake 1?", SUMMARY], other.stderr


def test_version_1_opens():
    autogram, _ = compiled(SURVEY)
    memory = MemoryObject.from_json(FIXTURE.read_bytes(), autogram)
    assert [autogram.reply(reply, memory)[0] for reply in "34"] == ["cake 1?", SUMMARY]


def test_history_and_prompts_are_saved_whatever_a_store_does_to_the_order_of_keys():
    source = """
        exec_node(action="set_prompt", instruction="P")
        while True: exec_node(action="chat", instruction="x")
    """
    autogram, model = compiled(source, ["a", "b", "c", "c"])
    _, memory = talk(autogram, "one")
    stored = json.dumps(json.loads(memory.to_json()), sort_keys=True, allow_nan=False)
    autogram.reply("two", memory)
    autogram.reply("two", MemoryObject.from_json(stored, autogram))
    assert sent(model, 2) == sent(model, 3)


IMPORTS = (
    "import collections as c, datetime as dt, decimal, fractions, pathlib, random, re, types, uuid, zoneinfo"
)


@pytest.mark.parametrize(
    ("value", "use"),
    [
        ("[None, True, 1, 1.0, -0.0, 10**30, 1e999, float('nan'), 2j, '\\ud800', b'\\xff', ...]", "v"),
        ("{(1, 2): {3}, 4: frozenset([5]), 'same': ['same', 0], None: bytearray(b'a')}", "v"),
        ("range(1, 9, 2), slice(1, 2), int, len, math, math.sqrt, ValueError('x')", "v"),
        ("decimal.Decimal('1.10'), fractions.Fraction(1, 3), uuid.UUID(int=1), pathlib.Path('a')", "v"),
        ("dt.datetime(2000, 1, 2, tzinfo=zoneinfo.ZoneInfo('UTC')), dt.time(1, tzinfo=dt.UTC)", "v"),
        ("c.Counter('aab'), c.deque([1], 2), c.OrderedDict(a=1), dt.timedelta(1)", "v"),
        ("c.namedtuple('P', 'x y', defaults=[2])(1)", "v, type(v)(3)"),
        ("c.defaultdict(lambda: 7, a=1)", "v['a'], v['b']"),
        ("re.compile('a', re.I), types.SimpleNamespace(a=1), Cart()", "v"),
        ("list(re.finditer('(a)(b)?', 'a ab'))[1], re.fullmatch('a|ab', 'ab')", "v, v[0].groups()"),
        ("0\nfor _ in range(150): v = [v]", "v"),
        ("0\nfor _ in range(150): v = (v,)", "v"),
        ("0\nfor _ in range(150): v = {1: v}", "v"),
        ("0\nfor _ in range(75): v = types.SimpleNamespace(v=v)", "v"),
        ("0\nclass E(OSError):\n def __init__(s, a, b): super().__init__(a + b)\nv = E('a', 'b')", "v"),
        ("0\nimport logging\nv = logging.getLogger('a')", "v is logging.getLogger('a')"),
        ("0\nimport tempfile\nwith tempfile.TemporaryFile() as v: pass", "v.closed"),
        ("random.Random(1)", "v.random()"),
        (
            "zip(reversed([1, 2]), enumerate('ab', 5), map(str, {1: 2, 3: 4}.items()), filter(None, {7, 8}))",
            "list(v)",
        ),
        ("[[]] * 2", "v[0] is v[1]"),
        ("([],); v[0].append(v)", "v[0][0] is v"),
        ("[1].append", "v(2), v.__self__"),
    ],
)
def test_values(value, use):
    autogram, _ = compiled(
        f"{IMPORTS}\nv = {value}\n{PAUSE}\nshown = repr(({use}))", python_modules={"Cart": Cart}
    )
    _, memory = autogram.reply()
    loaded = through_json(memory, autogram)
    shown = [autogram.reply("", each)[1].get_variable_dict()["shown"] for each in (loaded, memory)]
    assert shown[0] == shown[1]


def test_what_conversations_share_is_saved_by_name():
    log = []
    autogram, _ = compiled(f"mine = log\n{PAUSE}\nmine.append(1)", python_modules={"log": log})
    autogram.reply("", through_json(autogram.reply()[1], autogram))
    assert log == [1]


@pytest.mark.parametrize(
    ("source", "message"),
    [
        (
            f"import threading\ndef f():\n d = {{'a': [threading.Lock()]}}\n {PAUSE}\nf()",
            r"'d' in f\(\) holds .*_thread.lock",
        ),
        (f"for n in (n for n in 'ab'):\n {PAUSE}", "under way at line 2.*generator.*Loop over a list"),
        (f"cart = make()\n{PAUSE}", "'cart' holds .*test_memory.Cart.*python_modules"),
        (f"deep = []\nfor _ in range(150): deep = [deep]\n{PAUSE}", "'deep' is nested more than 150"),
    ],
)
def test_a_value_that_cannot_be_saved_is_named_and_the_conversation_goes_on(source, message):
    autogram, _ = compiled(source, python_modules={"make": lambda: Cart()})
    _, memory = autogram.reply()
    with pytest.raises(AutogramError, match=message):
        memory.to_json()
    autogram.reply("on", memory)


def test_a_value_that_is_done_with_is_not_in_the_way():
    source = f"def f(): return (n for n in 'ab')\nfor n in f(): break\na = len(list(f()))\n{PAUSE}"
    autogram, _ = compiled(source)
    assert through_json(autogram.reply()[1], autogram).get_variable_dict() == {"n": "a", "a": 2}


def test_a_changed_program_is_named_but_comments_may_change():
    _, memory = compiled(SURVEY)[0].reply()
    changed, _ = compiled(SURVEY.replace("range(tries)", "range(9)"))
    with pytest.raises(AutogramError, match=r"has changed.*line 6, node '_ask_node1' differs"):
        MemoryObject.from_json(memory.to_json(), changed)
    with pytest.raises(AutogramError, match="has changed"):
        changed.reply("", memory)
    assert compiled(f"# A survey.\n\n{SURVEY}")[0].reply("", memory)[0] == "tea 1?"


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"version": 2}, "Upgrade langcode"),
        ({"type": "execution_result"}, "not 'autogram_memory'"),
        ({"frames": []}, "cannot be loaded"),
        ({"top": [["x", ["name", "", "eval"]]]}, "lacks 'eval'"),
        ({"top": [["x", ["call", 1, ["name", "", "print"], "hello"]]]}, "not a way to make a value"),
        ({"top": [["x", ["method", 1, "", "__class__"]]]}, "not a way to make a value"),
    ],
)
def test_json_that_is_no_memory(change, message):
    with pytest.raises(DataError, match=message):
        MemoryObject.from_json(json.dumps(json.loads(FIXTURE.read_text()) | change), compiled(SURVEY)[0])


def test_half_a_file_and_a_dict_are_refused():
    autogram, _ = compiled(SURVEY)
    with pytest.raises(DataError, match="cannot be loaded"):
        MemoryObject.from_json(FIXTURE.read_text()[:99], autogram)
    with pytest.raises(UsageError, match="from_json"):
        autogram.reply("", {})


@pytest.mark.parametrize("failure", [ModelError("down"), RuntimeError("bug")])
def test_a_failed_turn_leaves_the_memory_as_it_was(failure):
    source = f"""
        import random
        class Tally:
            __slots__ = ("a", "b")
            count = 0
        def note(seen=[]): seen.append(1)
        cart, tally, dice = Cart(), Tally(), random.Random(0)
        letters, nested = iter("abc"), ({{1}}, {{"k": []}})
        tally.a = 0
        for n in range(3):
            {PAUSE}
            cart.items.append(next(letters)); nested[0].add(n + 2); nested[1]["k"] += [n]; note()
            tally.a += 1; tally.b = dice.random(); Tally.count += 1; Tally.extra = fresh = 1
            exec_node(action="append_prompt", instruction="more")
            exec_node(action="thought", instruction="x")
        exec_node(action="chat", instruction="x")
    """
    autogram, _ = compiled(source, [failure, "a", "b", "c", "end"], python_modules={"Cart": Cart})
    _, memory = autogram.reply()
    before, cart = memory.to_json(), memory.get_variable_dict()["cart"]
    with pytest.raises((ModelError, AutogramError)):
        autogram.reply("first", memory)
    assert memory.to_json() == before
    assert [autogram.reply("again", memory)[0] for _ in range(3)] == ["pause", "pause", "end"]
    assert cart.items == ["a", "b", "c"]


def test_a_failed_turn_gives_back_what_a_loop_took_from_a_generator():
    source = f"for n in (k for k in 'abc'):\n exec_node(action='chat', instruction='x')\n {say('$n')}"
    autogram, _ = compiled(source, ["1", ModelError("down"), "2"])
    _, memory = talk(autogram, "")
    with pytest.raises(ModelError):
        autogram.reply("", memory)
    assert [autogram.reply("", memory)[0] for _ in range(2)] == ["2", "b"]


def test_a_loop_over_the_programs_own_iterator_is_undone_and_saved():
    source = """
        class Count:
            n = 0
            def __iter__(self): return self
            def __next__(self):
                self.n += 1
                return self.n
        for i, n in enumerate(Count()): exec_node(action="chat", instruction="[$i $n]")
    """
    autogram, model = compiled(source, ["a", ModelError("down"), "b", "c"])
    _, memory = autogram.reply()
    with pytest.raises(ModelError):
        autogram.reply("", memory)
    autogram.reply("", through_json(autogram.reply("", memory)[1], autogram))
    assert ("[1 2]" in sent(model, 2)[-1], "[2 3]" in sent(model, 3)[-1]) == (True, True)
