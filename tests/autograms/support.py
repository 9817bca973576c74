from langcode.autograms import Autogram, AutogramConfig, read_autogram
from langcode.models import ScriptedModel

FIBONACCI = """\
def fibonacci(n):
    if n <= 0:
        print("The sequence starts at 1.")
    elif n == 1:
        return 0
    elif n == 2:
        return 1
    else:
        last = fibonacci(n - 1)
        before = fibonacci(n - 2)
        return last + before
"""


def say(text):
    return f"exec_node(action='chat_exact', instruction={text!r})"


def compiled(source, answers=(), **config):
    model = ScriptedModel(answers)
    return read_autogram(source, model, AutogramConfig(**config)), model


def built(nodes, answers=(), **config):
    """From (name, action, instruction, transitions, further fields)."""
    model = ScriptedModel(answers)
    autogram = Autogram(AutogramConfig(**config), model=model)
    for name, action, instruction, transitions, *more in nodes:
        autogram.add_node(
            name=name, action=action, instruction=instruction, transitions=transitions, **dict(*more)
        )
    return autogram, model


def talk(autogram, *replies):
    """The opening text and the answer to each reply, and the memory."""
    texts, memory = [], None
    for reply in ("", *replies):
        text, memory = autogram.reply(reply, memory)
        texts.append(text)
    return texts, memory


def final_variables(source, answers=(), **config):
    text, memory = compiled(source, answers, **config)[0].reply()
    assert text is None
    return memory.get_variable_dict()


def sent(model, index=-1):
    return [message["content"] for message in model.requests[index].messages]
