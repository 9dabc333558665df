"""The worker processes. They are PyTorch's, and are stopped here, under one short deadline.

A worker's death is an error of the trainer's next wait for data. PyTorch raises it from a signal
handler, wherever the trainer is, which may be in the middle of its checkpoint.
"""

from __future__ import annotations

import collections
import contextlib
import itertools
import os
import pickle
import queue
import signal
import time
from typing import Any

import torch
from torch.utils.data._utils import signal_handling
from torch.utils.data.dataloader import _MultiProcessingDataLoaderIter

import unhang
from unhang import _native

from ..fetch import END, Failure, Pack
from ..maps import NAME
from ..state import Start
from .child import INTERRUPT, Reply, Server, unchanged

_POLL_SECONDS = 0.05
# What a worker gets to finish the sample that it is at, then to unwind, and then to be gone.
_FINISH_SECONDS = _UNWIND_SECONDS = _DYING_SECONDS = 0.5


class _Workers(_MultiProcessingDataLoaderIter):
    """PyTorch's iterator over no indices: it only starts the workers and their queues."""

    _shutdown = True  # until there is something to stop

    def __init__(self, loader: Any, stopping: Any) -> None:
        self._pid = os.getpid()
        self._stopping = stopping
        self._workers: list[Any] = []
        self._index_queues = []
        try:
            super().__init__(loader)
        except BaseException:
            self._shutdown_workers()
            raise
        # Or the rest of a batch whose worker ended as it wrote would be waited for for ever.
        self._worker_result_queue._writer.close()  # type: ignore[attr-defined]
        signal_handling._remove_worker_pids(id(self))  # type: ignore[attr-defined]

    def _still_running(self, seconds: float) -> list[Any]:
        end = time.monotonic() + seconds
        for worker in self._workers:
            worker.join(max(0.0, end - time.monotonic()))
        return [worker for worker in self._workers if worker.exitcode is None]

    def _shutdown_workers(self, exiting: Any = torch.utils.data._utils) -> None:
        # At exit, `multiprocessing` ends them, and this module's globals may be gone.
        if self._shutdown or exiting.python_exit_status is not False or self._pid != os.getpid():
            return
        self._shutdown = True
        self._stopping.value = True
        running = self._still_running(0)
        for worker in running:
            _native.expect_worker_end(worker.pid)
        # One that has died may have done so with a lock, which the others would wait for.
        if len(running) == len(self._workers):
            self._workers_done_event.set()
            for tasks in self._index_queues:
                tasks.put(None)
            for worker in self._still_running(_FINISH_SECONDS):
                os.kill(worker.pid, INTERRUPT)
            running = self._still_running(_UNWIND_SECONDS)
        for worker in running:
            worker.kill()
        self._still_running(_DYING_SECONDS)
        for tasks in self._index_queues:
            tasks.close()


class ProcessGroup:
    def __init__(self, loader: Any, count: int, base_seed: int) -> None:
        self.pid = os.getpid()
        self.count = count
        self.pass_number = 0
        # After each worker's last batch that the trainer has had: its generators, and its dataset.
        self.generators = [Start({}, {})] * count
        self.carried: list[Any] = [None] * count
        self._broken_because = ""
        self._early: collections.deque[Any] = collections.deque()
        stopping = loader.multiprocessing_context.RawValue("b")
        server: Any = Server(loader, base_seed, stopping)
        inner = torch.utils.data.DataLoader(
            server,
            batch_size=None,
            sampler=(),
            collate_fn=unchanged,
            worker_init_fn=server.set_up,
            generator=torch.Generator(),  # `History` has drawn the seed
            num_workers=1,  # more would warn of too few cores, at every epoch
            multiprocessing_context=loader.multiprocessing_context,
        )
        inner.num_workers = count
        self._stock = _Workers(inner, stopping)
        self._receiver = unhang.Pool(1, thread_name_prefix=NAME)

    def can_serve(self) -> bool:
        return self.pid == os.getpid() and not self._broken_because

    def standing(self) -> list[Start]:
        pairs = zip(self.generators, self.carried, strict=True)
        return [Start(at.shared, at.own, state) for at, state in pairs]

    def send(self, worker: int, task: Any) -> None:
        self._stock._index_queues[worker].put((0, pickle.dumps((self.pass_number, task))))

    def awaiting(self, worker: int | None) -> None:
        """For `unhang status`."""
        _native.set_awaited_worker(0 if worker is None else self._stock._workers[worker].pid)

    def begin_pass(self, pack: Pack, uncollected: Any, depth: int) -> unhang.Stream[Any]:
        """The replies to the tasks that are sent from now on, or the error that lost one."""
        self.pass_number = number = self.pass_number + 1
        replies: Any = self._stock._worker_result_queue
        early = self._early

        def receive(_: None) -> Reply | BaseException | None:
            while not unhang.cancelled():
                try:
                    reply = early.popleft() if early else replies.get(timeout=_POLL_SECONDS)[1]
                except queue.Empty:
                    continue
                except Exception as error:
                    return error
                if type(reply) is Reply and reply.pass_number > number:
                    early.appendleft(reply)  # this pass has ended, and has not heard yet
                    break
                if type(reply) is Reply and reply.pass_number == number:
                    return _packed(reply, pack, uncollected)
                if reply is not None and type(reply) is not Reply:
                    return RuntimeError(reply.exc_msg)  # from outside the user's code
            raise unhang.Cancelled("the loader was stopped")

        return self._receiver.map(receive, itertools.repeat(None), buffersize=depth)

    def fail(self, why: str) -> None:
        self._broken_because = why

    def check(self, lost: BaseException | None = None) -> None:
        """Raises, now and from now on, if a worker has died or a batch was lost on its way."""
        if self.pid != os.getpid():
            raise unhang.Forked("this pass belongs to the parent process: iterate the loader again")
        if lost is not None:
            self._stock._still_running(_DYING_SECONDS)  # a death is the likely cause
        for index, worker in enumerate(self._stock._workers):
            if not self._broken_because and (status := worker.exitcode) is not None:
                # PyTorch's words, which the guard knows, and to which it adds the line.
                how = f"exited unexpectedly with exit code {status}"
                if status < 0:
                    how = f"is killed by signal: {signal.strsignal(-status)}"
                self._broken_because = (
                    f"DataLoader worker (pid {worker.pid}) {how}. It was worker {index}"
                )
        if lost is not None and not self._broken_because:
            self._broken_because = f"a batch of a DataLoader's worker could not be received: {lost}"
        if self._broken_because:
            raise RuntimeError(
                f"{self._broken_because}. The loader's state_dict() resumes at the next batch"
            ) from lost

    def close(self) -> None:
        if self.pid == os.getpid():
            self._receiver.shutdown(wait=False)
            with contextlib.suppress(ProcessLookupError):
                self._stock._shutdown_workers()


def _packed(reply: Reply, pack: Pack, uncollected: Any) -> Reply:
    """Pins the batch, or sends it to the GPU, which only the rank's own process can do."""
    if reply.read is None or (batch := reply.read.batch) is END:
        return reply
    try:
        batch = batch if type(batch) is Failure else pack(unchanged, batch)
    except Exception as error:
        batch = Failure(error, f"as a batch of worker {reply.worker} was pinned")
    if type(batch) is Failure:
        batch.noted(uncollected)
    return reply._replace(read=reply.read._replace(batch=batch))
