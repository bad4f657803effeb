"""What every worker's process does: load a function, and answer calls of it."""

import asyncio
import os
import signal
import socket
import sys
import traceback
from collections.abc import Awaitable, Callable, Iterator
from typing import Any, TypeVar

import msgspec

from offbeat.configs.text import encodable
from offbeat.rollout.agents import api
from offbeat.rollout.data.rows import unpack_row
from offbeat.rollout.data.tasks import Task
from offbeat.rollout.lifeline import STOP_SIGNALS
from offbeat.rollout.workers.protocol import Hello, Reply, Request, Setup, frame, receive

T = TypeVar("T")

_TRACEBACK_CHARS = 4000


def start(load: Callable[[Setup], tuple[T, Hello]]) -> tuple[socket.socket, Setup, T, Hello]:
    signal.pthread_sigmask(signal.SIG_UNBLOCK, STOP_SIGNALS)  # as the user's code expects them
    # The channel arrives as stdout. What the user's code prints belongs in the log.
    channel = socket.socket(fileno=os.dup(1))
    os.dup2(2, 1)
    setup = next(messages(channel, Setup))
    try:
        loaded, hello = load(setup)
    except (Exception, SystemExit):
        channel.sendall(frame(Hello(failure=last_traceback())))
        raise SystemExit from None
    channel.sendall(frame(hello))
    return channel, setup, loaded, hello


def messages(channel: socket.socket, kind: type[T]) -> Iterator[T]:
    with channel.makefile("rb") as reader:
        while header := reader.read(8):
            yield msgspec.msgpack.decode(reader.read(int.from_bytes(header, "big")), type=kind)


async def serve_together(
    channel: socket.socket, call_type: type[T], answer: Callable[[T], Awaitable[Any]]
) -> None:
    reader, writer = await asyncio.open_connection(sock=channel)
    request_type = Request[call_type]  # type: ignore[valid-type]

    async def reply(number: int, call: T) -> None:
        writer.write(frame(Reply(number, [await answer(call)])))

    async with asyncio.TaskGroup() as calls:
        while True:
            request = await receive(reader, request_type)
            calls.create_task(reply(request.number, *request.calls))


def users_task(task: Task) -> api.Task:
    row = api.Task(unpack_row(task.packed_row))
    row.id, row.set, row.answers = task.task_id, task.set, task.answers
    row.messages, row.prompt, row.tools = task.messages, task.prompt, task.tools
    return row


def last_traceback() -> str:
    """Without the worker's own first frames, so that it starts in the user's code."""
    _, error, trace = sys.exc_info()
    worker = trace and trace.tb_frame.f_globals
    while trace and trace.tb_next and trace.tb_frame.f_globals is worker:
        trace = trace.tb_next
    return encodable("".join(traceback.format_exception(None, error, trace))[-_TRACEBACK_CHARS:])
