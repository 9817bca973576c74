"""Runs trials on a Dask cluster. Workers send each trial back, and only the caller writes the results file."""

import functools
import uuid
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any

import anyio
import distributed
from distributed.comm.core import CommClosedError

from langcode._support.loops import call_user, callers
from langcode.errors import LangcodeError
from langcode.evals._results_file import Trial
from langcode.evals._trials import Evaluation, TrialRequest, Workers, describe_failure, executor_factory

_CONNECT_SECONDS = 10


class _EvaluationPlugin(distributed.WorkerPlugin):
    """Sends the model and the docs to each worker once, and keeps that worker's pool of kernels.

    Dask also sets a plugin up on workers that join later.
    """

    def __init__(self, evaluation: Evaluation) -> None:
        self.evaluation = evaluation

    async def setup(self, worker: distributed.Worker) -> None:
        self._stack = AsyncExitStack()
        size, options = worker.state.nthreads + 1, self.evaluation.pool_options
        opening = executor_factory(self.evaluation.executor, size, options)
        self.factory = await self._stack.enter_async_context(opening)

    async def teardown(self, worker: distributed.Worker) -> None:
        await self._stack.aclose()


def _on_worker(plugin_name: str, method: Callable[..., Any], argument: object) -> Any:
    plugin: Any = distributed.get_worker().plugins[plugin_name]
    return callers.run(method, plugin.evaluation, plugin.factory, argument)


@asynccontextmanager
async def cluster(evaluation: Evaluation, concurrency: int | None, scheduler: Any) -> AsyncIterator[Workers]:
    """Run trials on Dask. `scheduler` is an address, a cluster or a client. A given client is left open."""
    owns_client = not isinstance(scheduler, distributed.Client)
    client: Any = await call_user(_connect, scheduler) if owns_client else scheduler
    plugin_name = f"langcode-{uuid.uuid4().hex}"

    async def call(method: Callable[..., Any], argument: object) -> Any:
        future = client.submit(_on_worker, plugin_name, method, argument, pure=False)
        try:
            return await call_user(future.result)
        except (distributed.client.FutureCancelledError, CommClosedError) as error:
            raise LangcodeError("The Dask scheduler was lost. Run the evaluation again to resume.") from error
        finally:
            future.release()

    async def run(request: TrialRequest) -> Trial:
        try:
            trial: Trial = await call(Evaluation.run, request)
        except distributed.KilledWorker as error:
            return evaluation.unscored(request).model_copy(update={"error": describe_failure(error)})
        return trial

    try:
        await call_user(client.register_plugin, _EvaluationPlugin(evaluation), plugin_name)
        threads = sum((await call_user(client.nthreads)).values())
        # Submit twice as many trials as there are threads, so that a worker never waits for its next trial.
        yield Workers(concurrency or max(2 * threads, 4), run, functools.partial(call, Evaluation.verify))
    finally:
        with anyio.CancelScope(shield=True):
            if client.status == "running":
                await call_user(client.unregister_worker_plugin, plugin_name)
            if owns_client:
                await call_user(client.close)


def _connect(scheduler: Any) -> distributed.Client:
    try:
        return distributed.Client(scheduler, timeout=_CONNECT_SECONDS, set_as_default=False)  # type: ignore[no-untyped-call]
    except (OSError, ValueError) as error:
        raise LangcodeError(f"Cannot reach a Dask scheduler at {scheduler}: {error}") from error
