"""Random Python programs that always end, and a way to watch one run under CPython or as an autogram."""

import builtins
import contextlib
import io
import random

from langcode.autograms import AutogramConfig, MemoryObject, read_autogram
from langcode.errors import AutogramError

NUMBERS = ["a", "b", "c"]
ERRORS = ["ZeroDivisionError", "ValueError", "(KeyError, IndexError)", "Exception", "NameError"]
PAUSE = "exec_node(action='chat_exact', instruction='pause')"
CLASSES = """\
class Box:
    made = 0
    def __init__(self, n):
        self.n = n
        Box.made += 1
    def __enter__(self):
        print('enter', self.n)
        return self.n
    def __exit__(self, kind, error, traceback):
        print('exit', kind and kind.__name__)
        return self.n % 2 == 0
    def __repr__(self):
        return f'Box({self.n}) of {Box.made}'
"""


class Writer:
    """With `pauses`, the program also has chat nodes, which do nothing under CPython."""

    def __init__(self, seed, pauses=False):
        self.random = random.Random(seed)
        self.pauses = pauses
        self.functions = []
        self.names = list(NUMBERS)
        self.loops = 0
        self.in_function = False

    def pick(self, *options):
        return self.random.choice(options)

    def program(self):
        lines = CLASSES.splitlines()
        lines += ["a, b, c, total = 1, 2, 3, 0", "xs, d, box = [3, 1, 2], {0: 5, 1: 7}, Box(4)"]
        for number in range(self.random.randint(1, 3)):
            lines += self.function(f"f{number}")
        for _ in range(3):  # Or most programs would end at their first few statements.
            lines += [
                "try:",
                *indent(self.block(2, in_loop=False)),
                "except Exception as e:",
                "    print(repr(e))",
            ]
        return "\n".join([*lines, *self.block(2, in_loop=False)]) + "\n"

    def function(self, name):
        self.in_function = True
        header = f"def {name}(a, b={self.pick('2', 'c + 1')}, *rest, depth=1, seen=[]):"
        body = ["global total", f"print('{name}', a, b, rest, len(seen))", "seen.append(0)", "total += 1"]
        body += self.pick(["c = a - b"], ["c = a - b"], ["c = 1"], ["c = 0"], ["if a > 0: c = 2"])
        if self.random.random() < 0.4:
            body += ["if depth > 0:", f"    b += {name}(b, depth=depth - 1) or 0"]
        body += self.block(2, in_loop=False, size=3)
        body += [f"return {self.number(1)}"] if self.random.random() < 0.97 else ["return"] * self.pauses
        self.functions.append(name)
        self.in_function = False
        return [header, *indent(body)]

    def block(self, depth, in_loop, size=2):
        count = self.random.randint(1, size)
        return [line for _ in range(count) for line in self.statement(depth, in_loop)]

    def statement(self, depth, in_loop):
        if self.pauses and self.random.random() < 0.2:
            return [PAUSE]
        if depth and self.random.random() < 0.45:
            return self.compound(depth - 1, in_loop)
        name, other = self.random.sample(NUMBERS, 2)
        n = lambda: self.number(2)  # noqa: E731
        simple = [
            lambda: f"{name} = {n()} % 50",
            lambda: f"{name} {self.pick('+=', '-=', '//=', '%=', '^=', '|=')} {n()} % 9",
            lambda: f"{name}, {other} = {n()} % 9, {n()} % 9",
            lambda: f"{name} = {other} = {n()} % 7",
            lambda: f"{name}, *_ = {self.sequence(2)}",
            lambda: f"xs[{n()} % 3] {self.pick('=', '+=')} {n()} % 9",
            lambda: f"d[{n()} % 4], {name} = {n()}, {n()} % 5",
            lambda: f"box.n {self.pick('=', '-=')} {n()} % 9",
            lambda: f"xs.append({n()} % 9)",
            lambda: f"print({n()}, {self.sequence(2)}, sep={self.pick('None', 'str(total)')})",
            lambda: f'print(f"{{{n()}:>{{{n()} % 4}}}}|{{xs!r}}|{{{n()}}} $a")',
            lambda: f"print({{{n()} % 3: {n()}, **d, 9: {n()}}})",
            lambda: f"print({{k % 2: {self.scoped('k')} for k in {self.sequence(1)}}})",
            lambda: f"assert {n()} != 2, {n()}",
            lambda: f"if {self.test(1)}: raise ValueError({n()})",
            lambda: self.pick("pass", "pass", f"del d[{n()} % 2]"),
        ]
        if in_loop:
            simple += [lambda: f"if {self.test(1)}: {self.pick('break', 'continue')}"] * 4
        if self.in_function:
            simple += [lambda: f"if {self.test(1)}: return {n()}"] * 3
        return [self.pick(*simple)()]

    def compound(self, depth, in_loop):
        def suite(header, in_loop=in_loop):
            return [header, *indent(self.block(depth, in_loop))]

        def maybe(header):
            return suite(header) if self.random.random() < 0.4 else []

        kind = self.pick("if", "if", "for", "for", "while", "try", "try", "finally", "match", "with")
        if kind == "if":
            return suite(f"if {self.test(2)}:") + maybe(f"elif {self.test(2)}:") + maybe("else:")
        if kind == "for":
            name, items = self.pick(*NUMBERS), self.sequence(2)
            header = self.pick(f"for {name} in {items}:", f"for i, {name} in enumerate({items}):")
            return suite(header, True) + maybe("else:")
        if kind == "while":
            self.loops += 1
            header = f"while (w{self.loops} := w{self.loops} + 1) < 4 and {self.test(1)}:"
            return [f"w{self.loops} = 0", *suite(header, True), *maybe("else:")]
        if kind == "try":
            lines = [*suite("try:"), f"except {self.pick(*ERRORS)} as error:", "    print(repr(error))"]
            lines += indent(self.block(depth, in_loop) + self.pick([], [], [], ["raise"]))
            return lines + maybe("except Exception:") + maybe("else:") + maybe("finally:")
        if kind == "finally":
            return suite("try:") + suite("finally:")
        if kind == "with" and not self.pauses:
            return suite(f"with Box({self.number(1)}) as {self.pick(*NUMBERS)}, Box(1):")
        cases = suite("case 0 | 1:") + suite("case 2 if b > 1:") + maybe("case _:")
        return [f"match {self.number(2)} % 4:", *indent(cases)]

    def scoped(self, name):
        self.names.append(name)
        text = self.number(1)
        self.names.pop()
        return text

    def number(self, depth):
        if not depth:
            return self.pick(*self.names, "total", "box.n", str(self.random.randint(0, 6)))
        n = lambda: self.number(depth - 1)  # noqa: E731
        options = [
            n,
            lambda: f"({n()} {self.pick('+', '-', '*', '+', '-', '//', '%')} {n()})",
            lambda: f"({n()} {self.pick('and', 'or')} {n()} {self.pick('and', 'or')} {n()})",
            lambda: f"({n()} if {self.test(depth - 1)} else {n()})",
            lambda: f"{self.pick('max', 'min')}(-{n()}, *xs[:2], {n()})",
            lambda: f"{self.pick('sum', 'len')}({self.sequence(depth)})",
            lambda: f"xs[{n()} % {self.pick(3, 3, 3, 5)}]",
            lambda: f"d.get({n()}, {n()})",
        ]
        if self.functions:
            shapes = [
                "{}",
                "{}, {}",
                "b={}, a={}",
                "*[{}, {}], {}",
                "{}, **dict(b={})",
                "{}, depth={} % 2",
            ] * 9
            shape = self.pick(*shapes, "", "{}, a={}", "{}, x={}")
            options += [lambda: f"{self.pick(*self.functions)}({shape.format(n(), n(), n())})"] * 4
        return self.pick(*options)()

    def test(self, depth):
        n = lambda: self.number(depth)  # noqa: E731
        return self.pick(
            lambda: f"{n()} {self.pick('<', '>', '==', '!=')} {n()}",
            lambda: f"{n()} <= {n()} < {n()}",
            lambda: f"not {n()} % 3",
            lambda: f"{n()} in xs",
        )()

    def sequence(self, depth):
        n = lambda: self.number(depth - 1)  # noqa: E731
        name = self.pick("k", "a")
        options = [
            lambda: f"range({n()} % 4)",
            lambda: f"({n()}, {n()})",
            lambda: f"xs[{n()} % 2:{n()} % 4]",
            lambda: "sorted(d)",
            lambda: f"[{self.scoped(name)} for {name} in xs[:3] if {self.scoped(name)} % 2]",
            lambda: f"[{self.scoped('j')} for k in range({n()} % 3) for j in range(k + 1)]",
        ]
        if self.functions and not self.pauses:
            options.append(lambda: f"sorted(xs[:2], key={self.pick(*self.functions)})")
            options.append(lambda: f"list({self.scoped('k')} for k in (1, 2))")
        return self.pick(*options)()


def indent(lines):
    return [f"    {line}" for line in lines]


def watch(run):
    """What a program printed, how it ended, and the values that it left."""
    variables, printed, ending = {}, io.StringIO(), ""
    with contextlib.redirect_stdout(printed):
        try:
            run(variables)
        except Exception as error:
            ending, variables = repr(error), {}
    shown = {name: repr(variables.get(name)) for name in (*NUMBERS, "total", "xs", "d", "box", "i", "k", "j")}
    return same_in_every_python(printed.getvalue()), same_in_every_python(ending), shown


def same_in_every_python(text):
    """A comprehension that reads an unset local gives a NameError in 3.11 and an UnboundLocalError later."""
    text = text.replace("UnboundLocalError", "NameError").replace("free variable", "local variable")
    return text.replace(" in enclosing scope", "")


def under_cpython(source):
    def run(variables):
        variables.update(__name__="__main__", __builtins__=builtins, exec_node=lambda **fields: None)
        exec(compile(source, "<program>", "exec"), variables)

    return watch(run)


def as_autogram(source, between_turns=lambda memory, autogram: memory, **config):
    autogram = read_autogram(source, autogram_config=AutogramConfig(**config))

    def run(variables):
        memory = None
        while not (memory and memory.finished):
            try:
                _, memory = autogram.reply("", memory)
            except AutogramError as error:
                raise error.__cause__ or error from None
            memory = between_turns(memory, autogram)
        variables.update(memory.get_variable_dict())

    return watch(run)


def through_json(memory, autogram):
    return MemoryObject.from_json(memory.to_json(), autogram)
