"""Saved conversations, after their program has been edited."""

from pathlib import Path

import pytest

from langcode.autograms import MemoryObject
from langcode.errors import AutogramError
from tests.autograms.support import compiled

SAVED = Path(__file__).parent / "fixtures" / "memory-v1-flow.json"
SOURCE = """
def ask(question, ending="Please."):
    exec_node(action="chat_exact", instruction="$question $ending", transitions=["next", "return 'No idea'"],
              transition_question="Did they answer?", transition_choices=["yes", "no"])
    return _last_user_reply
exec_node(action="set_prompt", instruction="Be brief.")
answers = {"name": ask("Who are you?")}
if answers["name"] != "Nobody":
    said = exec_node(action="chat_exact", instruction="Welcome.")
"""


def test_edited_wording_resumes_and_is_used():
    edited = SOURCE.replace("Welcome.", "Hello, $answers").replace("Did they answer?", "Is that a name?")
    for old in ("Please.", "No idea", "Be brief.", "Who are you?"):
        edited = edited.replace(old, "Other words.")
    autogram, model = compiled(edited, ["yes", "yes"])
    for saved in (SAVED.read_text(), compiled(SOURCE)[0].reply()[1].to_json()):
        assert autogram.reply("Ada", MemoryObject.from_json(saved, autogram))[0] == "Hello, {'name': 'Ada'}"
    assert "Is that a name?" in model.requests[0].messages[0]["content"]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"Nobody"', '"Somebody"'),
        ('{"name"', '{"title"'),
        ("said =", "told ="),
        ('"next", "return', '"quit", "return'),
        ('"set_prompt"', '"thought"'),
        ("answers = ", "extra = 1\nanswers = "),
    ],
)
def test_any_other_edit_is_refused(old, new):
    autogram, _ = compiled(SOURCE.replace(old, new))
    with pytest.raises(AutogramError, match="has changed"):
        MemoryObject.from_json(SAVED.read_text(), autogram)
