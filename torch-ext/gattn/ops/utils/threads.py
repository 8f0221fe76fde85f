"""An executor that works in any thread. `ThreadPoolExecutor` takes no work once the main thread has ended."""

import threading
from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import Any, TypeVar

Result = TypeVar("Result")


class NewThreads(Executor):
    """Each task runs in a thread of its own, which has none of the caller's modes, at most `most` at a time."""

    def __init__(self, most: int = 32, name: str | None = None) -> None:
        self.turns, self.name = threading.Semaphore(most), name
        self.threads: list[threading.Thread] = []

    def submit(self, function: Callable[..., Result], /, *args: Any, **kwargs: Any) -> Future[Result]:
        future: Future[Result] = Future()

        def run() -> None:
            with self.turns:
                if future.set_running_or_notify_cancel():
                    try:
                        future.set_result(function(*args, **kwargs))
                    except BaseException as error:  # the caller gets it from the future
                        future.set_exception(error)

        self.threads.append(threading.Thread(target=run, name=self.name))
        self.threads[-1].start()
        return future

    def shutdown(self, wait: bool = True, *, cancel_futures: bool = False) -> None:
        for thread in self.threads if wait else ():
            thread.join()
