"""Runs a script in a fork of a process that has already imported the ACP SDK, which takes most of a second.

    warm.py SOCKET                     serves, until its input ends
    warm.py SOCKET SCRIPT ARGUMENT...  stands in for the script: lends it all that a process has, and exits as it does

The script ends with its stand-in.
"""

import json
import os
import runpy
import select
import socket
import sys
import threading


def stand_in(address, argv):
    with socket.socket(socket.AF_UNIX) as line:
        line.connect(address)
        socket.send_fds(line, [b"."], [0, 1, 2])
        line.sendall(json.dumps([argv, os.getcwd(), dict(os.environ)]).encode() + b"\n")
        sys.exit(int(line.recv(8)))


def serve(address):
    import acp  # noqa: F401

    with socket.create_server(address, family=socket.AF_UNIX) as listener:
        print(flush=True)
        while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
            with listener.accept()[0] as line:
                if os.fork() == 0:
                    try:
                        if os.fork() == 0:
                            become_script(line)
                        line.sendall(b"%d" % os.waitstatus_to_exitcode(os.wait()[1]))
                    finally:
                        os._exit(0)


def become_script(line):
    for number, lent in enumerate(socket.recv_fds(line, 1, 3)[1]):
        os.dup2(lent, number)
    sys.argv, folder, env = json.loads(line.makefile().readline())
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    threading.Thread(target=lambda: (select.select([line], [], []), os._exit(1)), daemon=True).start()
    runpy.run_path(sys.argv[0], run_name="__main__")


if __name__ == "__main__":
    stand_in(sys.argv[1], sys.argv[2:]) if sys.argv[2:] else serve(sys.argv[1])
