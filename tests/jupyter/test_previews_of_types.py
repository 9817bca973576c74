"""Python fills in a class's annotations when they are first read, which is no change."""

from tests.jupyter.workspace.conftest import run

CLASSES = """
import copy, dataclasses, sys, typing
if sys.version_info < (3, 14):
    Node = int
@dataclasses.dataclass
class Node:
    next: typing.Optional[Node] = None
class Plain:
    size: int
    def grow(self, by: int): ...
class Point(typing.NamedTuple):
    x: int
class Row(typing.TypedDict):
    name: str
node, plain = Node(), Plain()
"""


def test_reading_annotations_changes_nothing(jupyter):
    run(jupyter, CLASSES)
    reading = (
        "list(map(typing.get_type_hints, [Node, Plain, Plain.grow, Point, Row])), copy.copy(plain), node"
    )
    assert str(jupyter.preview(reading).changes) == "Nothing changed."
    assert "~ node" in str(jupyter.preview("node.next = Node()").changes)
