"""Copying, pickling and saving another framework's agent that holds an adapter."""

import copy
import pickle

import cloudpickle
import pytest

from langcode.errors import UsageTypeError
from langcode.jupyter import Jupyter, KernelPool, Limits

dspy = pytest.importorskip("dspy")

from langcode.frontends.dspy import Interpreter  # noqa: E402


def program_on(source):
    return dspy.RLM(
        "start: int -> total: int", interpreter_factory=Interpreter.factory(source, rollback=True)
    )


def total_of(program, code):
    from dspy.utils import DummyLM

    with dspy.context(lm=DummyLM([{"plan": "Next.", "code": code}])):
        return program(start=5).total


def saved_and_loaded(program, folder):
    program.save(folder, save_program=True)
    return dspy.load(folder, allow_pickle=True)


def test_a_program_on_a_function_is_saved_without_what_the_function_reads(tmp_path, monkeypatch):
    def open_session():
        import os

        jupyter = Jupyter.local(environ={"TOKEN": os.environ["TOKEN"]})
        jupyter.run_cell("import os; rows = [1, len(os.environ['TOKEN'])]")
        return jupyter

    monkeypatch.setenv("TOKEN", "hunter22")
    assert total_of(saved_and_loaded(program_on(open_session), tmp_path), "SUBMIT(start + sum(rows))") == 14
    assert b"hunter22" not in (tmp_path / "program.pkl").read_bytes()


def test_a_program_on_a_pool_is_loaded_with_a_pool_of_the_same_kind(tmp_path):
    (work := tmp_path / "work").mkdir()
    (work / "three").write_text("3")
    with KernelPool(size=0, cwd=work, limits=Limits(text_chars=500)) as pool:
        loaded = saved_and_loaded(program_on(pool), tmp_path / "saved")
    assert total_of(loaded, "SUBMIT(start + int(open('three').read()))") == 8


@pytest.mark.parametrize(
    "options", [{"environ": {"KEY": "hunter22"}}, {"url": "http://127.0.0.1:1/?token=hunter22"}]
)
def test_a_pool_that_may_hold_secrets_is_not_saved(options, tmp_path):
    with (
        KernelPool(size=0, **options) as pool,
        pytest.raises(RuntimeError, match="may hold secrets") as caught,
    ):
        program_on(pool).save(tmp_path, save_program=True)
    assert "hunter22" not in str(caught.value) + repr((tmp_path / "program.pkl").read_bytes())


def test_a_program_on_a_session_can_be_copied_and_says_why_it_cannot_be_saved(tmp_path):
    with Jupyter.local() as jupyter:
        jupyter.run_cell("rows = [1, 2]")
        program = program_on(jupyter)
        assert total_of(copy.deepcopy(program), "SUBMIT(start + sum(rows))") == 8
        with pytest.raises(RuntimeError, match=r"given a session.*KernelPool, or a function"):
            program.save(tmp_path, save_program=True)
        program.save(tmp_path / "state.json")
        program.load(tmp_path / "state.json")


def test_a_wrong_source_is_named():
    with pytest.raises(UsageTypeError, match="not 'local'"):
        Interpreter.factory("local")
    with pytest.raises(dspy.CodeInterpreterError, match="must return a new session"):
        Interpreter(lambda: None).start()


@pytest.mark.slow
def test_the_other_adapters_refuse_to_be_copied_or_pickled():
    from langcode.frontends import deepagents, pydantic_ai, smolagents

    kinds = [
        smolagents.Executor,
        pydantic_ai.Capability,
        pydantic_ai.WorkspaceBackend,
        deepagents.SandboxBackend,
    ]
    with Jupyter.local(environ={"KEY": "hunter22"}) as jupyter:
        for kind in kinds:
            for duplicate in (copy.deepcopy, pickle.dumps, cloudpickle.dumps):
                with pytest.raises(TypeError, match="A session cannot be pickled or copied"):
                    duplicate(kind(jupyter))
            assert "hunter22" not in repr(kind(jupyter))


@pytest.mark.slow
def test_a_saved_smolagent_that_names_its_executor_is_not_loaded_without_one():
    import smolagents

    from langcode.frontends.smolagents import Executor

    model = smolagents.OpenAIModel("m", api_base="http://127.0.0.1:1", api_key="x")
    with Jupyter.local(environ={"KEY": "hunter22"}) as jupyter, pytest.MonkeyPatch.context() as patch:
        patch.setenv("OPENAI_API_KEY", "x")
        executor = Executor(jupyter)
        saved = smolagents.CodeAgent([], model, executor=executor, executor_type="langcode").to_dict()
        assert "hunter22" not in repr(saved)
        with pytest.raises(ValueError, match="Unsupported executor type: langcode"):
            smolagents.CodeAgent.from_dict(saved)
        assert smolagents.CodeAgent.from_dict(saved, executor=executor).python_executor is executor
