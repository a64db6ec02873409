"""A Ray executor in a process on the cluster's network, behind the interface of an executor."""

import os
import pickle
import signal
import subprocess
import sys
import threading
from functools import partial

import cloudpickle

from tunecli.executors.cluster import connect


class ExecutorProxy:
    def __init__(self, cluster):
        self._process = subprocess.Popen(
            [*cluster.command_prefix, sys.executable, "-P", __file__, cluster.address],
            env={**os.environ, **cluster.env},
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.is_elastic = self._read_response()

    def __getattr__(self, method):
        return partial(self._call_method, method)

    def wake_up(self):
        self._process.send_signal(signal.SIGUSR1)

    def close(self):
        self._call_method("close")
        self._process.communicate()

    def _call_method(self, method, *arguments):
        cloudpickle.dump((method, arguments), self._process.stdin)
        self._process.stdin.flush()
        return self._read_response()

    def _read_response(self):
        response = pickle.load(self._process.stdout)
        if isinstance(response, Exception):
            raise response
        return response


def serve_requests(address):
    responses = os.fdopen(os.dup(1), "wb", buffering=0)
    os.dup2(2, 1)
    # Not a handler, which would wait for the main thread if a Ray thread received the signal.
    signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGUSR1])
    executor = connect(address)

    def forward_wakeups():
        while signal.sigwait([signal.SIGUSR1]):
            executor.wake_up()

    threading.Thread(target=forward_wakeups, daemon=True).start()
    responses.write(pickle.dumps(executor.is_elastic))
    while sys.stdin.buffer.peek(1):
        method, arguments = pickle.load(sys.stdin.buffer)
        try:
            response = getattr(executor, method)(*arguments)
        except Exception as error:
            response = error
        responses.write(pickle.dumps(response))


if __name__ == "__main__":
    serve_requests(sys.argv[1])
