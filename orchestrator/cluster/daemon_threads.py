"""Daemon threads with futures. Unlike an executor's threads, they never delay the driver's exit."""

import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress


def run_in_thread[**P](function: Callable[P, object], *args: P.args, **kwargs: P.kwargs) -> Future:
    """Call `function` in a daemon thread, and return the future of its result."""
    future: Future = Future()

    def run_function() -> None:
        try:
            future.set_result(function(*args, **kwargs))
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run_function, daemon=True).start()
    return future


class CompletionFuture(Future):
    """A future that completes when the study ends, or with the first error of any thread."""

    def start_thread(
        self, function: Callable, *arguments: object, completes_on_return: bool = False
    ) -> None:
        """Call `function` in a daemon thread, whose exception fails this future.

        With `completes_on_return`, a normal return completes this future too.
        """

        def propagate_result(thread_future: Future) -> None:
            if error := thread_future.exception():
                self.report_failure(error)
            elif completes_on_return and not self.done():
                self.set_result(None)

        run_in_thread(function, *arguments).add_done_callback(propagate_result)

    def report_failure(self, error: BaseException) -> None:
        """Fail with `error`, unless this future is already complete."""
        with suppress(InvalidStateError):
            self.set_exception(error)
