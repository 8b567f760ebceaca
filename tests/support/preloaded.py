"""Runs a script in a fork of a process that has imported torch, which saves seconds at each start.

    preloaded.py serve SOCKET [MODULE...]
    preloaded.py run SOCKET SCRIPT ARGUMENT...

The second stands for the script: it passes on its environment and output, and ends as the script
does. The script dies with it, and finds its process group in $WORKER_GROUP.
"""

import contextlib
import json
import os
import signal
import socket
import sys


def run(path, command):
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as server:
        server.connect(path)
        environment = {**os.environ, "WORKER_GROUP": str(os.getpgrp())}
        socket.send_fds(server, [json.dumps([command, environment]).encode()], [1, 2])
        code = int(server.recv(16))
    if code < 0:
        os.kill(os.getpid(), -code)
    sys.exit(code)


def supervise(client):
    """Returns in the script's process, with its command."""
    import threading

    request, outputs, _, _ = socket.recv_fds(client, 1 << 18, 2)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    if script := os.fork():

        def kill_with_client():
            client.recv(1)
            with contextlib.suppress(ProcessLookupError):
                os.kill(script, signal.SIGKILL)

        threading.Thread(target=kill_with_client, daemon=True).start()
        try:
            client.send(b"%d" % os.waitstatus_to_exitcode(os.waitpid(script, 0)[1]))
        finally:
            os._exit(0)
    client.close()
    for number, output in enumerate(outputs, 1):
        os.dup2(output, number)
        os.close(output)
    command, environment = json.loads(request)
    os.environ.clear()
    os.environ.update(environment)
    return command


def serve(path, modules):
    import atexit
    import gc
    import importlib
    import runpy

    import torch
    import torch._dynamo

    import support.torch_common  # noqa: F401

    for name in modules:
        importlib.import_module(name)
    torch.set_num_threads(1)
    gc.freeze()
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    listener = socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET)
    listener.bind(path)
    listener.listen(64)
    print(json.dumps({"event": "preloaded"}), flush=True)
    while (client := listener.accept()[0]) and os.fork():
        client.close()
    listener.close()
    sys.argv = supervise(client)
    torch.seed()
    code = 0
    try:
        runpy.run_path(sys.argv[0], run_name="__main__")
    except SystemExit as stop:
        code = stop.code
    # Tearing down the interpreter would first copy all the pages that the fork shares.
    atexit._run_exitfuncs()
    sys.stdout.flush()
    os._exit(code)


if __name__ == "__main__":
    if sys.argv[1] == "serve":
        serve(sys.argv[2], sys.argv[3:])
    else:
        run(sys.argv[2], sys.argv[3:])
