"""Annotations, aliases, type parameters and other objects of newer Pythons come back whole.

Each case needs a version of Python in the kernel. `make test-all` runs them all.
"""

import pytest

from tests.jupyter.workspace.conftest import run

HELPERS = """
import dataclasses, enum, functools, inspect, sys, typing
from typing import get_type_hints as hints
"""

# The first version that has the feature, the definitions, and what must be true of them.
CASES = {
    "variables of the older kind": (
        (3, 10),
        """
T, P = typing.TypeVar('T', bound=int, covariant=True), typing.ParamSpec('P')
class Box(typing.Generic[T]): ...
def call(f: typing.Callable[P, T], *args: P.args, **kwargs: P.kwargs) -> T: ...
""",
        """
assert Box.__parameters__ == (T,) and T.__bound__ is int and T.__covariant__ and T.__module__ == '__main__'
assert hints(call) == {'f': typing.Callable[P, T], 'args': P.args, 'kwargs': P.kwargs, 'return': T}
""",
    ),
    "annotated classes": (
        (3, 9),
        """
class Plain:
    Unit = float
    size: Unit
    def grow(self, by: Unit) -> None: ...
class Row(typing.TypedDict):
    name: str
class Wide(Row, total=False):
    size: int
class Point(typing.NamedTuple):
    x: int
    y: float = 0
class Sized(typing.Protocol):
    size: int
class Colour(enum.Enum):
    RED: int = 1
""",
        """
assert hints(Plain) == {'size': float} and hints(Plain.grow) == {'by': float, 'return': type(None)}
assert hints(Wide) == {'name': str, 'size': int} and Wide.__required_keys__ == {'name'}
assert hints(Point) == hints(Point.__new__) == {'x': int, 'y': float} and Point(1) == (1, 0)
assert hints(Sized) == {'size': int} and hints(Colour) == {'RED': int}
class Wider(Wide):
    more: bytes
assert list(hints(Wider)) == ['name', 'size', 'more']
""",
    ),
    "annotations as text": (
        (3, 9),
        "exec('from __future__ import annotations\\nclass Text:\\n    size: Later')",
        "assert vars(Text)['__annotations__'] == {'size': 'Later'}",
    ),
    "aliases": (
        (3, 12),
        """
type Tree = list[Tree] | int
type Pairs[K: Later, *Ts, **P] = dict[K, tuple[*Ts]]
type Used[T] = list[T]
Used.__value__
uses = list[Tree], Tree | None
Made = typing.TypeAliasType('Made', int)
class Holder:
    Unit = float
    type Units = list[Unit]
def make():
    local = bytes
    type Nested = tuple[local, Nested]
    return Nested
nested = make()
""",
        """
Later = str
assert Tree.__value__ == list[Tree] | int and Tree.__module__ == '__main__' and uses == (list[Tree], Tree | None)
K, Ts, P = Pairs.__type_params__
assert Pairs.__value__ == dict[K, tuple[*Ts]] and K.__bound__ is str and type(P) is typing.ParamSpec
assert Used.__value__ == list[Used.__type_params__[0]] and Made.__value__ is int and Made.__module__ == '__main__'
assert Holder.Units.__value__ == list[float] and nested.__value__ == tuple[bytes, nested]
""",
    ),
    "type parameters": (
        (3, 12),
        """
def head[T: Later, U: (int, Later), *Ts, **P](items: list[T], *rest: P.args) -> T: return T
class Node[T: Node[T]]:
    def join[U](self, other: U) -> T: ...
""",
        """
Later = str
T, U, Ts, P = head.__type_params__
assert head([]) is T is head.__annotations__['return'] and T.__bound__ is str and T.__infer_variance__
assert U.__constraints__ == (int, str) and U.__bound__ is None and head.__annotations__['rest'] == P.args
(T,) = Node.__type_params__
assert T.__bound__ == Node[T] and Node.__parameters__ == (T,)
assert Node.join.__annotations__ == {'other': Node.join.__type_params__[0], 'return': T}
""",
    ),
    "defaults of type parameters": (
        (3, 13),
        """
class Box[T: int = Later, **P = [str], *Ts = *tuple[int]]: ...
type Maybe[T = Later] = T | None
Old = typing.TypeVar('Old', default=None, infer_variance=True)
""",
        """
Later = bool
assert [each.__default__ for each in Box.__type_params__] == [bool, [str], *tuple[int]]
assert Box.__type_params__[0].__bound__ is int and Maybe.__type_params__[0].__default__ is bool
assert Old.has_default() and Old.__default__ is None and Old.__infer_variance__
""",
    ),
    "forward annotations": (
        (3, 14),
        """
@dataclasses.dataclass
class Node:
    next: Node | None = None
    later: list[Later] = ()
@dataclasses.dataclass(slots=True)
class Slim:
    next: typing.Optional[Slim] = None
class Row(typing.TypedDict):
    rows: list[Row]
    later: Later
class Link(typing.NamedTuple):
    to: Later
class Plain:
    if True:
        later: Later
    def copy(self) -> Plain: ...
def visit(node: Later) -> Later: ...
@functools.wraps(visit)
def wrapper(*args): ...
cached, chain = functools.cache(visit), Node(Node())
""",
        """
Later = str
assert hints(Node) == {'next': Node | None, 'later': list[str]} and chain == Node(Node())
assert dataclasses.fields(Node)[0].type.evaluate() == Node | None and hints(Node.__init__)['later'] == list[str]
assert hints(Slim) == {'next': Slim | None} and hints(Row) == {'rows': list[Row], 'later': str}
assert hints(Link) == hints(Link.__new__) == {'to': str} and hints(Plain) == {'later': str}
assert hints(visit) == hints(wrapper) == hints(cached) == {'node': str, 'return': str}
assert hints(Plain.copy) == {'return': Plain}
""",
    ),
    "evaluated and unevaluated": (
        (3, 14),
        """
Unit, calls = int, []
def read(x: Unit): ...
def unread(x: calls.append(1) or Unit): ...
class Read:
    x: Unit
class Unread:
    x: Unit
type ReadAlias = Unit
type UnreadAlias = Unit
read.__annotations__['added'] = bytes
Read.__annotations__, ReadAlias.__value__
Unit = str
""",
        """
import annotationlib
assert calls == []
Unit = float
assert read.__annotations__ == {'x': int, 'added': bytes} and hints(Read) == {'x': int} and ReadAlias.__value__ is int
assert hints(unread) == hints(Unread) == {'x': float} and UnreadAlias.__value__ is float
assert annotationlib.get_annotations(read, format=annotationlib.Format.STRING) == {'x': 'Unit'}
""",
    ),
    "a pydantic model": (
        (3, 14),
        """
import pydantic
class Part(pydantic.BaseModel):
    size: int
    parts: list[Part] = []
part = Part(size=1, parts=[{'size': 2}])
""",
        "assert part == Part(size='1', parts=[{'size': 2}]) and hints(Part)['parts'] == list[Part]",
    ),
    "constant slices": (
        (3, 9),
        """
class Index:
    def __getitem__(self, index): return index
def parts(text): return text[1:3], (lambda: text[::-1])(), Index()[:2, 1:]
""",
        "assert parts('abcd') == ('bc', 'dcba', (slice(2), slice(1, None)))",
    ),
    "counters": (
        (3, 9),
        "import itertools; ids, halves = itertools.count(), itertools.count(-1, 0.5); next(ids)",
        "assert (next(ids), next(halves), next(halves)) == (1, -1, -0.5)",
    ),
    "template strings": (
        (3, 14),
        "rows = [1]; text = t'Rows: {rows!r:>9}.'; later = functools.partial(pow, functools.Placeholder, 2)",
        """
(part,) = text.interpolations
assert text.strings == ('Rows: ', '.') and part.value is rows and later(3) == 9
assert (part.expression, part.conversion, part.format_spec) == ('rows', 'r', '>9')
""",
    ),
    "lazy imports, sentinels and frozen dictionaries": (
        (3, 15),
        """
lazy import absent, xml.dom.minidom
lazy import wsgiref.util as util
lazy from os.path import join as joined
UNSET = sentinel('UNSET')
def given(value=UNSET): return value is not UNSET
rows = [1]
frozen = frozendict(rows=rows)
""",
        """
assert repr(globals()['absent']) == "<lazy_import 'absent'>"
assert xml.dom.minidom.parseString and util.__name__ == 'wsgiref.util' and joined.__name__ == 'join'
assert not given() and not given(UNSET) and UNSET.__module__ == '__main__' and frozen['rows'] is rows
""",
    ),
}


def needs(jupyter, version):
    if jupyter.evaluate(f"__import__('sys').version_info < {version}"):
        pytest.skip(f"The kernel's Python is older than {version[0]}.{version[1]}.")


@pytest.mark.parametrize("case", CASES)
def test_types_come_back(first, second, copier, case, tmp_path):
    version, definitions, check = CASES[case]
    needs(first, version)
    run(first, HELPERS + definitions)
    copy = copier.take(first)
    assert copy.uncopied == {}
    assert copier.restore(second, copy) == {}
    second.save(tmp_path / "again.state")
    run(second, check)
    run(first, check)  # Taking the copy has evaluated nothing.
    run(first, "%reset -f")
    first.load(tmp_path / "again.state")
    run(first, check)


def test_a_load_does_not_take_a_class_with_other_fields_for_its_own(first, second, tmp_path):
    classes = "import typing\nclass Row(typing.TypedDict): {0}: int\nclass Plain: {0}: int"
    run(first, classes.format("saved"))
    first.save(tmp_path / "a.state")
    run(second, classes.format("own") + "\nkept = Row, Plain")
    second.load(tmp_path / "a.state")
    fields = "[list(each.__annotations__) for each in (Row, Plain, *kept)]"
    assert second.evaluate(fields) == [["saved"], ["saved"], ["own"], ["own"]]
