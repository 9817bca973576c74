import ast
import enum
import functools
import threading
from datetime import date
from typing import Annotated, Literal, Protocol

import pytest
from pydantic import BaseModel, Field

from langcode.errors import ToolError
from langcode.tools import Catalog, as_tool

pytestmark = pytest.mark.anyio


@pytest.fixture(params=["asyncio", "trio"])
def anyio_backend(request):
    return request.param


def add(a: int, b: int = 2) -> int:
    """Add two numbers."""
    return a + b


class Unit(enum.Enum):
    METRE = "m"
    FOOT = "ft"


class Point(BaseModel):
    x: float
    unit: Unit = Unit.METRE


class Connection:
    pass


def test_stub_is_the_signature_with_real_defaults_and_the_docstring():
    assert as_tool(add).stub == 'def add(a: int, b: int = 2) -> int:\n    """Add two numbers."""'


def test_stub_drops_module_names_but_not_dots_in_literals():
    def plan(day: "date | None", host: Literal["a.b"], stops: list[Point]) -> None: ...

    heading = as_tool(plan).stub.splitlines()[0]
    assert heading == "def plan(day: date | None, host: Literal['a.b'], stops: list[Point]) -> None:"


def test_stub_tells_what_a_type_name_does_not():
    def move(to: Point, speed: Annotated[int, Field(gt=0, description="Knots")]): ...

    stub = as_tool(move).stub
    assert '"ft"' in stub
    assert '"x"' in stub
    assert "Knots" in stub
    assert "speed: int" in stub


@pytest.mark.parametrize("description", ['ends in "', 'has """ inside', "two\nlines", "C:\\", ""])
def test_stub_is_valid_python(description):
    assert ast.parse(as_tool(add, description=description).stub).body[0].name == "add"


def test_overrides_leave_the_first_tool_alone():
    first = as_tool(add)
    second = as_tool(first, name="plus")
    assert as_tool(first) is first
    assert (first.name, second.name, second.description) == ("add", "plus", "Add two numbers.")
    assert as_tool(second, description="Sum.").stub.endswith('"""Sum."""')
    assert second(1, b=5) == 6


@pytest.mark.parametrize(
    ("function", "name"), [(lambda: 1, None), (add, "get-weather"), (add, "class"), (add, ""), (3, None)]
)
def test_refuses_what_a_model_could_not_call(function, name):
    with pytest.raises(ToolError, match=r"identifier|is a function"):
        as_tool(function, name=name)


async def test_arguments_are_converted():
    def describe(day: date, to: Point, *rest: int, **flags: bool):
        return day, to, rest, flags

    assert await as_tool(add).call(["3"], {"b": "2"}) == 5
    assert await as_tool(describe).call(["2024-02-29", {"x": 1, "unit": "ft"}, "7"], {"fast": "yes"}) == (
        date(2024, 2, 29),
        Point(x=1, unit=Unit.FOOT),
        (7,),
        {"fast": True},
    )


@pytest.mark.parametrize(
    ("args", "kwargs", "message"),
    [
        ([], {}, "missing a required argument: 'a'"),
        ([1, 2, 3], {}, "too many positional"),
        ([1], {"c": 1}, "unexpected keyword argument 'c'"),
        ([1.5], {}, "a: Input should be a valid integer.*got 1.5"),
        (["x", "y"], {}, "a: .*got 'x'; b: .*got 'y'"),
    ],
)
async def test_a_misfit_names_the_signature_and_the_argument(args, kwargs, message):
    with pytest.raises(ToolError, match=rf"add\(a: int, b: int = 2\).*{message}"):
        await as_tool(add).call(args, kwargs)


async def test_a_field_as_default_gives_its_default_and_its_bounds():
    def page(size: int = Field(10, le=50)):
        return size

    assert await as_tool(page).call() == 10
    with pytest.raises(ToolError, match="less than or equal to 50"):
        await as_tool(page).call([51])


async def test_fields_make_a_new_default_for_each_call_in_any_order():
    def note(seen: list = Field(default_factory=list), text: str = Field()):  # noqa: B008
        seen.append(text)
        return seen

    tool = as_tool(note)
    assert [await tool.call([], {"text": text}) for text in "ab"] == [["a"], ["b"]]


async def test_a_protocol_is_passed_unchecked():
    class Sized(Protocol):
        def __len__(self): ...

    def size(of: Sized):
        return len(of)

    assert await as_tool(size).call(["abc"]) == 3


async def test_any_class_can_be_a_parameter_and_unknown_names_cost_the_others_nothing():
    def query(connection: Connection, rows: "int", frame: "pandas.DataFrame"):  # noqa: F821
        return connection, rows, frame

    tool, connection = as_tool(query), Connection()
    assert await tool.call([connection, "1", "any"]) == (connection, 1, "any")
    assert "connection: Connection" in tool.stub
    with pytest.raises(ToolError, match="instance of Connection"):
        await tool.call([1, 1, 1])


async def test_what_a_partial_fixes_is_hidden_and_cannot_be_changed():
    def fetch(city: str, key: str, **more):
        """Look a city up."""
        return city, key

    tool = as_tool(functools.partial(fetch, key="secret"))
    assert tool.stub == 'def fetch(city: str, **more):\n    """Look a city up."""'
    assert await tool.call(["Oslo"]) == ("Oslo", "secret")
    with pytest.raises(ToolError):
        await tool.call(["Oslo"], {"key": "other"})


async def test_every_kind_of_callable():
    class Doubler:
        async def __call__(self, n: int):
            """Double it."""
            return 2 * n

    async def halve(n: float):
        return n / 2

    assert as_tool(Doubler()).description == "Double it."
    assert await as_tool(Doubler()).call(["4"]) == 8
    assert await as_tool(halve).call([3]) == 1.5
    assert await as_tool(max).call([1, 9]) == 9
    assert await as_tool("a,b".split).call([","]) == ["a", "b"]
    assert await as_tool(functools.cache(add)).call(["1"]) == 3


async def test_sync_functions_leave_the_loop_free_and_their_errors_pass_through():
    assert await as_tool(threading.get_ident).call() != threading.get_ident()
    with pytest.raises(ZeroDivisionError):
        await as_tool(lambda: 1 / 0, name="fail").call()


def frameworks_tools():
    import pydantic_ai
    import smolagents
    from langchain_core.tools import StructuredTool, tool

    def scale(number: int, factor: int = 2) -> int:
        """Multiply a number.

        Args:
            number: What to multiply.
            factor: By how much.
        """
        return number * factor

    async def awaited(number, factor=2):
        return number * factor

    number = {"type": "integer", "description": "What to multiply."}
    schema = {
        "type": "object",
        "properties": {"number": number, "factor": {"type": "integer", "default": 2}},
        "required": ["number"],
    }
    return [
        tool(scale, parse_docstring=True),
        StructuredTool(name="scale", description="Multiply a number.", args_schema=schema, coroutine=awaited),
        smolagents.tool(scale),
        pydantic_ai.Tool(scale),
        pydantic_ai.Tool.from_schema(lambda **given: scale(**given), "scale", "Multiply a number.", schema),
    ]


@pytest.mark.anyio
async def test_other_frameworks_tools():
    for tool in map(as_tool, frameworks_tools()):
        assert tool.stub.startswith("def scale(number: int, factor: int = 2)"), tool.stub
        assert "Multiply a number." in tool.stub and "What to multiply." in tool.stub
        assert (await tool.call(["4"]), await tool.call([], {"number": 4, "factor": 3})) == (8, 12)
        with pytest.raises(ToolError, match="number: Input should be a valid integer"):
            await tool.call(["many"])


@pytest.mark.anyio
async def test_a_langchain_tool_that_takes_one_string():
    from langchain_core.tools import Tool as TextTool

    tool = as_tool(TextTool("shout-it", str.upper, "Make it loud."))
    assert (tool.name, await tool.call(["hi"])) == ("shout_it", "HI")


def test_what_a_pydantic_ai_tool_demands_is_not_dropped():
    import pydantic_ai

    def erase(path: str): ...

    guarded = pydantic_ai.Tool(erase, requires_approval=True)
    with pytest.raises(ToolError, match="requires approval"):
        as_tool(guarded)
    assert as_tool(as_tool(guarded, approve=bool), name="other").approve is bool
    guarded.takes_ctx = True
    with pytest.raises(ToolError, match="RunContext"):
        as_tool(guarded, approve=bool)


def test_a_catalog_shows_few_tools_whole_and_searches_many():
    tools = [as_tool(lambda: 0, f"report_{n}", f"The sales of region {n}.") for n in range(300)]
    refund = as_tool(lambda order: 0, "issueRefund", "Send a customer's money back.")
    assert Catalog([refund, tools[0]]).describe() == f"{refund.stub}\n\n{tools[0].stub}"
    catalog = Catalog([*tools, refund])
    assert catalog.search('refunds: "OR" NEAR( *') == catalog.search("customers' money") == ["issueRefund"]
    assert catalog.search("") == catalog.search("weather") == []
    told = catalog.describe("Refund order 7, and give the sales of its region.")
    assert "301 functions" in told and refund.stub in told and told.count("def ") == 11
    assert catalog.search_tool("region 123", 1) == tools[123].stub


def test_a_tool_may_write_unless_it_says_otherwise():
    reader = as_tool(add, read_only=True)
    assert not as_tool(add).read_only and reader.read_only
    assert as_tool(reader, name="plus").read_only and not as_tool(reader, read_only=False).read_only
    with pytest.raises(ToolError, match="read_only must be True or False, not 'no'"):
        as_tool(add, read_only="no")
