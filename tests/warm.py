"""A `tvec` for DVC's stages that skips the imports: it has a waiting process, which has done them, fork itself.

The stage is still a process of its own, with DVC's arguments, folder, environment and output.
"""

import gc
import json
import os
import socket
import sys

SHIM = """#!{python} -S
import json, os, socket, sys
with socket.socket(socket.AF_UNIX) as server:
    server.connect({address!r})
    socket.send_fds(server, [b"-"], [0, 1, 2])
    server.sendall(json.dumps([sys.argv[1:], os.getcwd(), dict(os.environ)]).encode() + b"\\n")
    sys.exit(server.recv(1)[0])
"""


def serve(address):
    with socket.socket(socket.AF_UNIX) as listener:
        listener.bind(address)
        listener.listen()
        gc.disable()
        import mlflow.store.tracking.sqlalchemy_store  # noqa: F401
        import peft  # noqa: F401
        from huggingface_hub import constants

        import pipelines.report.page
        import pipelines.training.launch  # noqa: F401
        from pipelines.cli import main

        gc.freeze()
        gc.enable()
        while True:
            with listener.accept()[0] as client:
                if not (child := os.fork()):
                    for number, descriptor in enumerate(socket.recv_fds(client, 1, 3)[1]):
                        os.dup2(descriptor, number)
                    sys.stdout = os.fdopen(1, "w")
                    sys.stderr = os.fdopen(2, "w", 1)
                    arguments, folder, environment = json.loads(client.makefile().readline())
                    os.chdir(folder)
                    os.environ.clear()
                    os.environ.update(environment)
                    constants.HF_HUB_CACHE = environment["HF_HUB_CACHE"]
                    main(arguments)
                client.sendall(bytes([os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]) % 256]))


if __name__ == "__main__":
    serve(sys.argv[1])
