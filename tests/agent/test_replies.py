import json
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcode._support.text import fence
from langcode.agent._prompts.replies import BadReply, read_solution
from langcode.agent._records import Solution
from langcode.models import ModelReply, ModelRequest, ScriptedModel
from tests.agent.conftest import py

MARKDOWN = 'text = """\n```python\nprint(0)\n```\n"""\nprint(text)'
FIELDS = {"prefix": "Plan.", "imports": "import os", "code": "print(os.sep)"}


def read(reply):
    """As an agent would get the reply: through a model, which takes the thinking out."""
    return read_solution(anyio.run(ScriptedModel([reply]).generate, ModelRequest([])))


@pytest.mark.parametrize(
    ("reply", "source"),
    [
        ("<think>\n```python\ndraft()\n```\n</think>\n```python\nx = 1\n```", "x = 1"),
        ("Hmm\n```python\nx = draft()\n```\n</think>\n```python\nprint(x)\n```", "print(x)"),
        ("```python\nx = 1\n```\n<thinking>\n```python\nx = 2\n```\n</thinking>", "x = 1"),
        ("I strip `<think>` tags.\n```python\ntag = '</think>'\n```", "tag = '</think>'"),
        ("```bash\npip install x\n```\n```python\nx = 1\n```\n```output\n1\n```", "x = 1"),
        ("```python\nprint(1)\n```\nIt prints:\n```\n1\n```", "print(1)"),
        (f"```python\n{MARKDOWN}\n```\nDone.", MARKDOWN),
        (f"````python\n{MARKDOWN}\n````", MARKDOWN),
        ("```python\nx = '```'  # or ```\ny = 1\n```", "x = '```'  # or ```\ny = 1"),
        ("```python\nx = 1  # it's `x`\n```\nThat's all.", "x = 1  # it's `x`"),
        ("```python\nx = 1```", "x = 1"),
        ("```python\nx = 1 ```", "x = 1"),
        ("```python\nx = 1 ", "x = 1"),
        ("Here: ```python\nx = 1\n```", "x = 1"),
        ("~~~Python3\r\nx = 1\r\n~~~\r\n", "x = 1"),
        ("1. Run:\n   ```py\n   if x:\n       y()\n   ```", "if x:\n    y()"),
        ("```\nx = 1\n```", "x = 1"),
        ("import os\nfrom os importpath", "import os\nfrom os importpath"),
        ("The name was wrong.\n\nX = 1\n\nprint(X)\n\nThis prints one.", "X = 1\n\nprint(X)"),
        ("def f():\n    return 1", "def f():\n    return 1"),
        ("```python\nx = 1\n```\nBetter:\n```python\nx = 2\nprint(x)\n```", "x = 2\nprint(x)"),
        ("```python\ndef f(): 1\n```\nUse:\n```python\nprint(f())\n```", "def f(): 1\n\nprint(f())"),
        ("```python\ndef f(): 1\n```\n```python\ndef f(): 2\n```\n```python\nf()\n```", "def f(): 2\n\nf()"),
        ("```python\nx = 1\n```\n```python\nx = x + 1\n```\n```python\nx\n```", "x = 1\n\nx = x + 1\n\nx"),
        ("```python\ndef f():\n    return 1\n```\nNote\n```python\nreturn 1\n```", "def f():\n    return 1"),
        ("```python\ndef f(): 1\n```\n```python\n>>> f()\n```", "def f(): 1"),
        ("```python\nx = 1\n```\nFinal:\n```python\nx = (\n```", "x = ("),
    ],
)
def test_only_the_final_whole_program_is_taken(reply, source):
    assert read(reply).source == source


PROSE = ["", "Now print the updated total:", "Oops, use this instead:", "Then, again:", "Output:", "Danach:"]
LOAD = "import pandas as pd\ndf = pd.read_csv('a.csv')\n"
SHOW = "def show(n):\n    lines = []\n    lines.append(n)\n    print(lines)"


@pytest.mark.parametrize(
    ("blocks", "kept"),
    [
        (["prices.append(10)", "print(total())"], [0, 1]),
        (["totals[0] = sum([4, 5, 6])", "print(totals[0])"], [0, 1]),
        (["rows.sort()", "save(rows)", "print(len(rows))"], [0, 1, 2]),
        (["totals[0] = 1", "totals[1] = 2"], [0, 1]),
        (["print(a)", "print(b)"], [0, 1]),
        (["print(xs)", "xs.sort()", "print(xs)"], [0, 1, 2]),
        (["import os", "x = (", "print(os.sep)"], [0, 1, 2]),
        (["x = f(3)", "x.head()"], [0, 1]),
        (["x = f(3)", "print(x)"], [0, 1]),
        (["x = f(3)", "X"], [0, 1]),
        (["x = f(3)", "Report(x)"], [0, 1]),
        (["x = f(3)", "SendMail('me')"], [0, 1]),
        (["!pip list", "save(1)"], [0, 1]),
        (["plt.hist(a)\nplt.show()", "plt.hist(b)\nplt.show()"], [0, 1]),
        ([LOAD, "df['b'] = df.a * 2", "df = df.dropna()", "df.to_csv('b.csv')"], [0, 1, 2, 3]),
        # A function, and then its uses or its output.
        ([SHOW, "show(1)", "show(2)"], [0, 1, 2]),
        (["def f(n): return n", "r = f(1)\nprint(r)", "r = f(2)\nprint(r)"], [0, 1, 2]),
        (["def f(n): return n", "assert f(1) == 1", "1"], [0, 1]),
        (["print(f(3))", "[0, 1, 5]"], [0]),
        (["print(f(3))", "{'mean': np.float64(2.5)}"], [0]),
        (["print(f(3))", "Result(mean=2.5)"], [0]),
        (["print(f(3))", "The mean (in kg) is 2.5"], [0]),
        (["mean = f(3)\nprint(f'mean = {mean}')", "mean = 2.5"], [0]),
        (["print(df)", "   a  b\n0  1  2"], [0]),
        (["xs = load()\nxs.sort()\nprint(xs)", "xs.sort()"], [0]),
        # Drafts.
        (["receipt = pay(900)", "receipt = pay(9)"], [1]),
        (["def f(): 1\nr = f()\nprint(r)", "def f(): 2\nprint(f())"], [1]),
        ([f"{LOAD}m = df.a.sum()\nprint(m)", f"{LOAD}m = df.a.mean()\nprint(m)"], [1]),
        (["df['a'] *= 2", "df['a'] *= 2\nprint(df)"], [1]),
        ([LOAD, "df.to_csv('b.csv')", f"{LOAD}df.to_csv('b.csv')\nprint(1)"], [2]),
        # Either a draft or a step.
        (["pay(900)", "pay(9)"], None),
        (["pay(9)", "pay(9)"], None),
        (["os.remove('a')", "shutil.move('a', 'b')"], None),
        (["!rm a", "!rm b"], None),
        (["prices.append(10)", "prices.append(20)"], None),
        (["df['a'] = df.a * 2", "df['a'] = df.a * 3"], None),
        (["def pay(n): bank.send(n)", "pay(900)", "pay(9)"], None),
        (["n = 1\nprint(n)", "n = 2\nprint(n)"], None),
        (["mean = f(3)\nprint(mean)", "mean = 2.5"], None),
        (["df = load(1)\ndf.to_csv('a')", "df = load(2)\ndf.to_csv('b')"], None),
    ],
)
def test_the_code_alone_decides_which_blocks_run(blocks, kept):
    for prose in PROSE:
        reply = ModelReply(f"\n{prose}\n".join(map(py, blocks)))
        if kept is None:
            with pytest.raises(BadReply, match="in one block"):
                read_solution(reply)
        else:
            assert read_solution(reply).source.split() == " ".join(blocks[at] for at in kept).split()


@pytest.mark.parametrize(
    "wrapper",
    [
        *("<code>{}</code>", "Thought: multiply.\n<code>\n{}\n</code>", "<pre><code>{}</code></pre>"),
        *("<execute>\n{}\n</execute>", "<execute_ipython>{}</execute_ipython>", "<python>{}</python>"),
        *("[PYTHON]\n{}\n[/PYTHON]", "<|python_tag|>{}<|eom_id|>", "<code>\n```python\n{}\n```\n</code>"),
        "<function=run>\n<parameter=code>\n{}\n</parameter>\n</function>",
        '<tool_call>{{"name": "python", "arguments": {{"code": "{}"}}}}</tool_call>',
    ],
)
@pytest.mark.parametrize("in_chat", [False, True])
def test_the_wrappers_that_models_were_trained_on(wrapper, in_chat):
    reply = ModelReply(wrapper.format("print(6 * 7)"))
    assert read_solution(reply, labelled_only=in_chat).source == "print(6 * 7)"


@pytest.mark.parametrize(
    "reply",
    [
        ModelReply("Plan.\n```python\nimport os\n\nprint(os.sep)\n```\nEnjoy."),
        ModelReply(tool_arguments=json.dumps(FIELDS)),
        ModelReply(json.dumps(FIELDS, indent=2)),
        ModelReply(f"Sure.\n```json\n{json.dumps({'name': 'solution', 'arguments': FIELDS})}\n```"),
        ModelReply(f"<tool_call>[{json.dumps({'arguments': json.dumps(FIELDS)})}]</tool_call>"),
        ModelReply(json.dumps({"function": {"parameters": FIELDS}})),
        *(
            ModelReply(tool_arguments=json.dumps(FIELDS | change))
            for change in [
                {"code": "```python\nprint(os.sep)\n```", "imports": "```\nimport os\n```"},
                {"imports": ["import os"]},
                {"imports": ["os"]},
                *({"imports": none, "code": "import os\nprint(os.sep)"} for none in ("", None, [], "None")),
            ]
        ),
    ],
)
def test_every_form_gives_the_same_three_parts(reply):
    assert read_solution(reply) == Solution(**FIELDS)


@pytest.mark.parametrize(
    ("reply", "named"),
    [
        (ModelReply("You could use a loop."), "no Python code"),
        (ModelReply("First you\nimport the module and use it."), "no Python code"),
        (ModelReply("Answer: yes"), "no Python code"),
        (ModelReply("```bash\nls\n```"), "no Python code"),
        (ModelReply(""), "reply was empty"),
        (ModelReply("<think>```python\nx = 1\n```"), "thinking"),
        (ModelReply("```python\n# Your code here\n...\n```"), "code was empty"),
        (ModelReply("```python\n```"), "code was empty"),
        (ModelReply(tool_arguments='{"imports": "import os", "code": null}'), "code was empty"),
        (ModelReply(tool_arguments='{"code": "x = '), "not a JSON object"),
        (ModelReply("No.", finish="refusal"), "refused.* No."),
        (ModelReply(py("x = 1"), finish="error"), "gave up"),
        (ModelReply(py("x = 1") * 2 + f"\n{py(1)}" * 60), "more than 50 blocks"),
        (ModelReply("```python\nx = 1\n```", finish="length"), "cut off"),
        (ModelReply(tool_arguments=json.dumps(FIELDS), finish="length"), "cut off"),
        (ModelReply("```python\nx = 1\n", finish_is_known=False), "cut off"),
        (ModelReply("x" * 1_000_001), "longer than the limit"),
    ],
)
def test_replies_that_must_not_run(reply, named):
    with pytest.raises(BadReply, match=named):
        read(reply)


@pytest.mark.parametrize(
    ("source", "imports"),
    [
        ("import a\nfrom b import (\n    c,\n)\n!ls\nimport d", "import a\nfrom b import (\n    c,\n)"),
        ("import sys\nsys.path.append('lib')\nimport mine", "import sys"),
        ("try:\n    import a\nexcept ImportError:\n    a = None", ""),
        ("import os; os.getcwd()", ""),
        ("%%time\nimport os", ""),
    ],
)
def test_only_opening_imports_are_split_off(source, imports):
    solution = Solution.from_source(source)
    assert solution.imports == imports
    assert solution.source.split() == source.split()


@given(st.text("`\n\"'#a<>/think ~", max_size=40))
def test_any_string_in_code_survives_a_fence(text):
    source = f"x = {text!r}\ny = '''\n{text.replace(chr(39), '').replace(' ', '')}\n'''"
    assert read_solution(ModelReply(fence(source))).source == source


def test_a_real_tool_call_that_the_server_passed_on_as_text():
    """granite-3.3-2b wrote this: a list, with the name last and no `prefix`."""
    solution = read((Path(__file__).parent / "fixtures/granite-tool-call.txt").read_text())
    assert solution.imports.startswith("import pandas") and solution.code.endswith(
        "answer = count\nprint(count)"
    )
