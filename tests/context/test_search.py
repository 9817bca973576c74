import json
import pickle
import zipfile
from pathlib import Path

import anyio
import pytest
from hypothesis import given
from hypothesis import strategies as st

from langcode.context import Docs, Passage
from langcode.context._passages import BLOCK_CHARS, split_page
from langcode.context._search import KeywordIndex
from langcode.errors import DocsError, ModelError, UsageTypeError
from langcode.models import ModelReply, ScriptedModel

PAGES = {
    "tanks.md": "# Tanks\n\n## Filling\n\nCall `fill_tank` to add water.\n\n## Draining\n\nOpen the valve.",
    "pumps.rst": "Pumps\n=====\n\nErrors\n------\n\nA dry pump raises PressureError.",
    "other.md": "# Other\n\n" + "Nothing of note here. " * 40,
}


def by_topic(texts):
    return [["valve" in text or "empty" in text, "pump" in text, 0.1] for text in texts]


def test_what_fits_is_sent_whole_and_the_same_for_every_question():
    docs = Docs(PAGES)
    assert docs.context("fill") == Docs(dict(reversed(PAGES.items()))).context("pumps", "Error") == docs.text
    assert all(text in docs.text for text in PAGES.values())


def test_what_does_not_fit_is_searched_for_the_question_and_the_error():
    docs = Docs(PAGES, max_chars=400, top_k=2)
    assert "fill_tank" in docs.context("How is a tank filled?")
    assert "dry pump" not in docs.context("How is a tank filled?")
    both = docs.context("How is a tank filled?", error="tank " * 500 + "\n" + "-" * 600 + "PressureError")
    assert both.index("fill_tank") < both.index("[pumps.rst: Pumps > Errors]\nA dry pump")


@pytest.mark.parametrize("question", ["note", "tanks pumps", "zebra", "", "the"])
@pytest.mark.parametrize("budget", [1, 80, 500])
def test_the_context_is_within_the_budget_and_never_empty(question, budget):
    assert 0 < len(Docs(PAGES, max_chars=budget).context(question)) <= budget


@pytest.mark.parametrize(
    ("query", "text"),
    [
        ("pressure", "PressureError"),
        ("filling", "fill_tank"),
        ("排水", "打开阀门排水即可"),
        ("grüße", "Grüße"),
    ],
)
def test_words_are_found_within_names_and_unspaced_text(query, text):
    assert [each.text for each in Docs({"a": text, "b": "other", "c": "..."}).search(query)] == [text]


def test_code_blocks_are_not_cut_or_read_as_headings():
    code = "```python\n" + "# a comment\nx = 1\n\n" * 150 + "```"
    literal = "Like so::\n\n" + "    y = 2\n\n" * 150
    texts = [each.text for each in split_page("a", f"# Title\n\n{'word ' * 200}\n\n{code}\n\n{literal}\nEnd")]
    assert any(code in text for text in texts)
    assert any(literal.strip() in text for text in texts)


def test_each_piece_of_an_oversized_code_block_is_fenced():
    texts = [each.text for each in split_page("a", "```python\n" + "x = 1\n" * BLOCK_CHARS + "```")]
    assert all(text.startswith("```python\nx") and text.endswith("1\n```") for text in texts)
    assert sum(text.count("x = 1") for text in texts) == BLOCK_CHARS


@given(st.lists(st.sampled_from(["word", "", "```", "    word", "# Head", "word " * 400, "~~~python"])))
def test_no_word_is_lost_or_repeated(lines):
    text = "\n".join(lines)
    assert sum(each.text.count("word") for each in split_page("a", text)) == text.count("word")


@pytest.mark.anyio
@pytest.mark.parametrize("anyio_backend", ["asyncio", "trio"])
async def test_an_embedding_ranks_by_meaning_and_sees_each_passage_once():
    seen = []

    async def embed(texts):
        seen.extend(texts)
        await anyio.lowlevel.checkpoint()
        return by_topic(texts)

    docs = Docs(PAGES, embedding=embed)
    async with anyio.create_task_group() as group:
        for _ in range(3):
            group.start_soon(docs.asearch, "pump")
    assert (await docs.asearch("empty it", 1))[0].text == "Open the valve."
    assert sum("valve" in text for text in seen) == 1


def test_an_embedding_model_is_asked_by_name(site, monkeypatch):
    def embeddings(request):
        body = json.loads(request.rfile.read(int(request.headers["Content-Length"])))
        assert body["model"] == "tiny"
        data = [{"index": n, "embedding": list(map(float, v))} for n, v in enumerate(by_topic(body["input"]))]
        return 200, {"Content-Type": "application/json"}, json.dumps({"data": data[::-1]}).encode()

    monkeypatch.setenv("OPENAI_BASE_URL", site.url)
    with pytest.raises(DocsError, match=r"'tiny' failed.*404"):
        Docs(PAGES, embedding="tiny").search("empty it")
    site.routes["/embeddings"] = embeddings
    assert Docs(PAGES, embedding="tiny").search("empty it")[0].text == "Open the valve."


def test_a_retriever_needs_no_pages():
    docs = Docs(retriever=lambda query, count: [f"{count} on {query}", Passage("b", "wiki"), "c"], top_k=2)
    assert docs.context("valves") == "2 on valves\n\n[wiki]\nb"


@pytest.mark.parametrize(
    "options",
    [{"retriever": lambda *_: "text"}, {"retriever": lambda *_: [3]}, {"embedding": lambda _: [1.0, 2.0]}],
)
def test_a_wrong_answer_from_a_plug_in_is_named(options):
    with pytest.raises(DocsError, match=next(iter(options))):
        Docs(PAGES, **options).search("pump")


def test_a_source_given_to_the_constructor_points_to_load():
    with pytest.raises(UsageTypeError, match=r"Docs\.load"):
        Docs("docs/")


def test_saved_docs_come_back_with_their_index(tmp_path, monkeypatch):
    docs = Docs(PAGES)
    path = docs.save(tmp_path / "new" / "plumbing.docs")
    monkeypatch.delattr(KeywordIndex, "build")
    again = Docs.load(path)
    assert again.pages == docs.pages
    assert again.search("tank") == docs.search("tank") == pickle.loads(pickle.dumps(again)).search("tank")


def test_saved_vectors_are_used_only_with_the_embedding_that_made_them(tmp_path):
    path = Docs(PAGES, embedding=by_topic).save(tmp_path / "plumbing.docs")
    for order, embedded in (1, 2), (-1, 6):
        seen = []

        def embed(texts, order=order, seen=seen):
            seen.extend(texts)
            return [vector[::order] for vector in by_topic(texts)]

        assert Docs.load(path, embedding=embed).search("empty it")[0].text == "Open the valve."
        assert len(seen) == embedded


def test_version_1_opens():
    docs = Docs.load(Path(__file__).parent / "fixtures" / "v1.docs")
    assert docs.search("valve")[0] == Passage("Open the valve.", "tanks.md", "Tanks > Draining")


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("langcode-docs.json", '{"version": 2}', "Upgrade langcode"),
        ("langcode-docs.json", "{", "damaged"),
        ("word/document.xml", "", "did not write"),
    ],
)
def test_an_archive_that_cannot_be_read_says_why(tmp_path, name, content, message):
    with zipfile.ZipFile(tmp_path / "a.docs", "w") as archive:
        archive.writestr(name, content)
    with pytest.raises(DocsError, match=message):
        Docs.load(tmp_path / "a.docs")


@pytest.mark.anyio
async def test_as_a_tool_docs_answer_from_their_best_passages():
    model = ScriptedModel(["Open it.\n", ModelReply("Op", finish="length")])
    tool = Docs(PAGES).as_tool("manual", "The plumbing manual.", model=model, top_k=1)
    assert tool.stub == 'def manual(question: str) -> str:\n    """The plumbing manual."""'
    assert await tool.call(["How do I drain it?"]) == "Open it."
    system, user = model.requests[0].messages
    assert system["content"].endswith("\n\n[tanks.md: Tanks > Draining]\nOpen the valve.")
    assert user["content"] == "How do I drain it?"
    with pytest.raises(ModelError, match="cut off"):
        await tool.call(["And then?"])
