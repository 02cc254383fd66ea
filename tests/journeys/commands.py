"""Real commands in processes of their own, forked from one that has done the imports."""

import atexit
import contextlib
import itertools
import multiprocessing
import os
import signal
import sys

_FORKS = multiprocessing.get_context("forkserver")
_FORKS.set_forkserver_preload(
    [
        "alembic.command",
        "anthropic",
        "openai",
        "turnmill.api.entry",
        "turnmill.cli.progress",
        "turnmill.guardrails",
        "turnmill.workers.embedded",
    ]
)
_numbers = itertools.count(1)


def _main(arguments, folder, environment, log):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(environment)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    for stream, suffix in (1, "out"), (2, "err"):
        os.dup2(os.open(f"{log}.{suffix}", os.O_WRONLY | os.O_APPEND), stream)
    sys.argv = ["turnmill", *arguments]
    from turnmill import cli

    try:
        cli.main()
    finally:
        # Which multiprocessing leaves out.
        atexit._run_exitfuncs()


class Command:
    def __init__(self, folder, environment, arguments):
        self.arguments, self.signalled = [*map(str, arguments)], False
        self._log = folder / "logs" / f"{next(_numbers)}-{arguments[0]}"
        self._log.parent.mkdir(exist_ok=True)
        for suffix in ".out", ".err":
            self._log.with_suffix(suffix).touch()
        given = self.arguments, folder, environment, self._log
        self._process = _FORKS.Process(target=_main, args=given)
        self._process.start()
        self.pid = self._process.pid

    def __str__(self):
        return f"turnmill {' '.join(self.arguments)} ({self._log.name})"

    @property
    def status(self):
        """None while it runs."""
        return self._process.exitcode

    @property
    def out(self):
        return self._log.with_suffix(".out").read_text()

    @property
    def err(self):
        return self._log.with_suffix(".err").read_text()

    def wait(self, timeout):
        self._process.join(timeout)
        return self.status

    def signal(self, number):
        if self.status is None:
            self.signalled = True
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)
