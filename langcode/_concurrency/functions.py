"""Calling a user's function, which may be sync or async."""

import functools
import inspect
from collections.abc import Awaitable, Callable
from typing import Any, TypeVar, cast

import anyio
import anyio.to_thread

T = TypeVar("T")


def is_async(function: Any) -> bool:
    """Whether calling this gives a coroutine, also through a partial, a decorator or `__call__`."""
    while isinstance(function, functools.partial):
        function = function.func
    forms = (function, inspect.unwrap(function), type(function).__call__)
    return any(map(inspect.iscoroutinefunction, forms))


async def call_user(function: Callable[..., T | Awaitable[T]], /, *args: Any, **kwargs: Any) -> T:
    """Call a user's function: an async one in this task, a sync one in a worker thread.

    A thread cannot be interrupted, so on cancellation a sync function is left to finish alone.
    """
    call = functools.partial(function, *args, **kwargs)
    if inspect.iscoroutinefunction(function):
        value = call()
    else:
        # A limiter of its own: callers bound their concurrency, and nested calls must not wait for a slot.
        limiter = anyio.CapacityLimiter(1)
        # Boxed, since trio refuses a coroutine from a thread.
        (value,) = await anyio.to_thread.run_sync(lambda: (call(),), abandon_on_cancel=True, limiter=limiter)
    return cast(T, await value if inspect.isawaitable(value) else value)
