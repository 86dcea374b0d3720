"""Owns SciPy's SuperLU objects, which must be freed by the thread that created them.

SciPy records SuperLU's allocations per thread, and leaks them if another thread drops the last reference. A caller's
thread may exit before its factors are dropped. So only the main thread factorizes by itself, and other threads
delegate to owner threads that never exit. There are as many of those as there were concurrent factorizations.
"""

import os
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from functools import partial
from queue import SimpleQueue
from typing import Any

import numpy as np

type _TaskQueue = SimpleQueue[Callable[[], object]]  # its put is reentrant, and so safe in __del__

_idle_owners: deque[_TaskQueue] = deque()
_main_thread_tasks: _TaskQueue = SimpleQueue()  # run before the main thread's next factorization
if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_idle_owners.clear)  # a forked child inherits no threads


class SuperLU:
    """The result of ``scipy.sparse.linalg.splu(matrix, **options)``, which any thread may use and drop."""

    def __init__(self, matrix: Any, **options: Any) -> None:
        # The only reference to SciPy's object is in this list, so the thread that clears the list frees it.
        self._holder: list[Any] = []
        factorize = partial(_factorize_into, self._holder, matrix, options)
        if threading.current_thread() is threading.main_thread():
            self._owner_tasks = _main_thread_tasks
            while not _main_thread_tasks.empty():
                _main_thread_tasks.get()()
            factorize()
            return
        self._owner_tasks = _acquire_owner()
        future: Future[None] = Future()
        self._owner_tasks.put(partial(_run_and_report, factorize, future))
        try:
            future.result()
        finally:
            _idle_owners.append(self._owner_tasks)

    def solve(self, b: np.ndarray, trans: str = "N") -> np.ndarray:
        return self._holder[0].solve(b, trans=trans)

    def __del__(self) -> None:
        if not self._holder:
            return
        if self._owner_tasks is _main_thread_tasks and threading.get_ident() == threading.main_thread().ident:
            self._holder.clear()
        else:
            self._owner_tasks.put(self._holder.clear)


def _factorize_into(holder: list[Any], matrix: Any, options: dict[str, Any]) -> None:
    from scipy.sparse.linalg import splu

    holder.append(splu(matrix, **options))


def _acquire_owner() -> _TaskQueue:
    try:
        return _idle_owners.pop()
    except IndexError:
        tasks: _TaskQueue = SimpleQueue()
        threading.Thread(target=_run_tasks, args=(tasks,), name="gnnsparse-superlu", daemon=True).start()
        return tasks


def _run_tasks(tasks: _TaskQueue) -> None:
    while True:
        tasks.get()()


def _run_and_report(task: Callable[[], None], future: Future[None]) -> None:
    try:
        task()
    except BaseException as error:
        future.set_exception(error)
    else:
        future.set_result(None)
