"""Sets, gets and lists a kernel's variables. This runs on the core loop, so encoding and decoding go to threads."""

from __future__ import annotations

import keyword
import unicodedata
from typing import Any

from langcode._kernel.transfer import codec
from langcode._kernel.transfer.wire import CHUNK_BYTES, Refusal, check_size, chunks
from langcode._support.kernel_calls import Caller, KernelCall, KernelCallError, kernel_side
from langcode._support.loops import call_user
from langcode.errors import UsageError
from langcode.jupyter._workspace.packing import Packed, as_data, as_pickle, reads_arrow
from langcode.jupyter._workspace.records import Variable
from langcode.jupyter._workspace.transfer import KernelAccess, failing_to, transferring


def _identifier(name: str) -> str:
    if not isinstance(name, str) or not name.isidentifier() or keyword.iskeyword(name):
        raise UsageError(
            f"{name!r:.80} is not a variable's name. For an expression, assign it to a name in a cell first."
        )
    return unicodedata.normalize("NFKC", name)  # Python normalises the names in a cell in the same way.


async def put(kernels: KernelAccess, name: str, value: Any) -> None:
    """Set a variable: by pickle, or as plain data if the kernel cannot unpickle it."""
    name = _identifier(name)
    with failing_to(f"set {name!r}"):
        packed = await call_user(as_pickle, value)
        try:
            await _send(kernels, name, packed)
        except KernelCallError as error:
            try:
                packed = await call_user(as_data, value)
            except Refusal:
                raise error from None
            await _send(kernels, name, packed)


def _abandon(transfer: str) -> KernelCall[None]:
    return KernelCall(kernel_side.transfer.namespace.abandon, transfer)


async def _send(kernels: KernelAccess, name: str, packed: Packed) -> None:
    async with transferring(kernels, _abandon) as transfer:
        offset = 0
        for chunk, more in chunks(packed.parts):
            await transfer.call(
                KernelCall(
                    kernel_side.transfer.namespace.put,
                    transfer.id,
                    name,
                    packed.form,
                    offset,
                    more,
                    chunk=chunk,
                )
            )
            offset += len(chunk)


async def take(kernels: KernelAccess, name: str) -> Any:
    """Return a variable's value. It travels as plain data, so that nothing from the kernel runs on the host."""
    name = _identifier(name)
    message, more = bytearray(), True
    with failing_to(f"get {name!r}"):
        async with transferring(kernels, _abandon) as transfer:
            while more:
                more, chunk = await transfer.call(
                    KernelCall(
                        kernel_side.transfer.namespace.take,
                        transfer.id,
                        name=name,
                        arrow=reads_arrow(),
                        offset=len(message),
                    )
                )
                if more and len(chunk) != CHUNK_BYTES:
                    raise ValueError(
                        "Only the last chunk may be short, or a kernel could send chunks for ever."
                    )
                message += chunk
                check_size(len(message))
        return await call_user(codec.decode, message)


async def describe(call: Caller) -> dict[str, Variable]:
    """List the variables, each with its type and a summary."""
    with failing_to("list the variables"):
        rows = await call(KernelCall(kernel_side.transfer.summaries.describe))
        return {str(name): Variable(str(name), str(kind), str(summary)) for name, kind, summary in rows}
