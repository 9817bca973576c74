import gc
import json
import logging

import pytest
from distributed import LocalCluster

from langcode import Docs
from langcode.evals import evaluate


# distributed leaves sockets of the killed worker to the garbage collector.
@pytest.mark.filterwarnings("ignore::ResourceWarning", "ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.slow
def test_a_killed_worker_loses_no_trial(tmp_path):
    def model(messages):
        import os
        import signal

        assert "Set x." in messages[0]["content"]
        number = int(messages[-1]["content"].split()[1])
        if number == 2 and not (tmp_path / "killed").exists():
            (tmp_path / "killed").touch()
            os.kill(os.getpid(), signal.SIGKILL)
        return f"```python\nx = {number}\n```"

    questions = [{"question": f"Number {n}", "hidden_tests": f"assert x == {n}"} for n in range(5)]
    out = tmp_path / "out.jsonl"
    with LocalCluster(
        n_workers=2,
        threads_per_worker=1,
        host="127.0.0.1",
        dashboard_address="127.0.0.1:0",
        local_directory=tmp_path,
        silence_logs=logging.CRITICAL,
    ) as cluster:
        options = {"strategies": ["single", "full"], "docs": Docs({"guide": "Set x."}), "out": out}
        results = evaluate(questions, model, scheduler=cluster.scheduler_address, **options)
        assert not any(name.startswith("langcode") for name in cluster.scheduler.worker_plugins)
    gc.collect()
    assert (tmp_path / "killed").exists()
    assert list(results.to_dataframe().hidden_tests) == [1] * 10
    lines = [json.loads(line) for line in out.read_text().splitlines()[1:]]
    assert len(lines) == len({(line["id"], line["strategy"]) for line in lines}) == 10
