"""Forks `raise-scheduler` commands from a process that has done their imports. Linux only.

It runs as a script, whose standard input is a socket. Each request is a line of JSON with the
command's three standard streams attached, and each reply is a process id.
"""

import gc
import json
import os
import runpy
import socket
import sys


def load():
    import raise_cli.app
    import raise_cli.torch_check  # noqa: F401
    import service.api.server  # noqa: F401
    from service.models.loading import load_policy, warm_up

    warm_up(load_policy("raise"))
    gc.collect()
    gc.freeze()


def wait_for_a_command():
    """Answer requests until the tests end. Only a forked process returns, with its request."""
    with socket.socket(fileno=os.dup(0)) as tests:
        while True:
            line, streams, _, _ = socket.recv_fds(tests, 2**16, 3)
            if not line:
                os._exit(0)
            while not line.endswith(b"\n"):
                line += tests.recv(2**16)
            if (between := os.fork()) == 0:
                # The process in between ends at once, so that the tests adopt the command.
                if (command := os.fork()) == 0:
                    return json.loads(line), streams
                tests.sendall(f"{command} ".encode())
                os._exit(0)
            os.waitpid(between, 0)
            for stream in streams:
                os.close(stream)
            tests.sendall(b"\n")


def run(request, streams):
    for number, stream in enumerate(streams):
        os.dup2(stream, number)
        os.close(stream)
    sys.stdout = open(1, "w", closefd=False)  # noqa: SIM115
    sys.stderr = open(2, "w", 1, errors="backslashreplace", closefd=False)  # noqa: SIM115
    os.chdir(request["cwd"])
    os.environ.clear()
    os.environ.update(request["env"])
    sys.argv[1:] = request["arguments"]
    runpy.run_module("raise_cli", run_name="__main__", alter_sys=True)


if __name__ == "__main__":
    load()
    run(*wait_for_a_command())
