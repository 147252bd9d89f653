"""Runs the Milvus server of the `milvus` package, under that package's own Python: PORT FOLDER.

It listens on every interface whatever it is told, so it gets a network namespace to itself. The one way in is a
loopback socket that is bound before entering the namespace.
"""

import asyncio
import contextlib
import ctypes
import fcntl
import functools
import os
import signal
import socket
import struct
import subprocess
import sys
from pathlib import Path

SIOCSIFFLAGS, IFF_UP, PR_SET_PDEATHSIG = 0x8914, 1, 1


def enter_namespace(port, folder):
    door = socket.socket()
    door.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    door.bind(("127.0.0.1", int(port)))
    door.set_inheritable(True)
    flags = ["--net"] if os.geteuid() == 0 else ["--net", "--map-root-user"]
    os.execvp("unshare", ["unshare", *flags, sys.executable, "-P", __file__, port, folder, str(door.fileno())])


def start_milvus(folder):
    import milvus

    with socket.socket() as probe:
        fcntl.ioctl(probe, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))

    # Unpacking the programs takes seconds, so every server shares one copy.
    shared = Path(sys.prefix, "unpacked")
    with open(sys.executable, "rb") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        milvus._initialize_data_files(str(shared))
    with contextlib.suppress(FileExistsError):
        Path(folder, "bin").symlink_to(shared / "bin")

    die_with_parent = functools.partial(ctypes.CDLL(None).prctl, PR_SET_PDEATHSIG, signal.SIGKILL)
    subprocess.Popen = functools.partial(subprocess.Popen, preexec_fn=die_with_parent)
    server = milvus.default_server
    server.set_base_dir(folder)
    server.config.set("authorization_enabled", True)
    server.config.set("system_log_level", "warn")
    # A killed server's sessions must expire before the next one can start.
    server.config.set("common.session.ttl", 5)
    server.start()
    return server


async def pipe(reader, writer):
    with contextlib.closing(writer), contextlib.suppress(OSError):
        while data := await reader.read(1 << 18):
            writer.write(data)
            await writer.drain()


async def forward(door, server):
    async def connect(reader, writer):
        inner_reader, inner_writer = await asyncio.open_connection("127.0.0.1", server.listen_port)
        writer.get_extra_info("socket").setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        await asyncio.gather(pipe(reader, inner_writer), pipe(inner_reader, writer))

    await asyncio.start_server(connect, sock=door)
    while server.server_proc.poll() is None:
        await asyncio.sleep(0.2)
    sys.exit(f"Milvus exited. Its logs are in {server.config.base_data_dir}/logs.")


if __name__ == "__main__":
    if len(sys.argv) == 3:
        enter_namespace(*sys.argv[1:])
    asyncio.run(forward(socket.socket(fileno=int(sys.argv[3])), start_milvus(sys.argv[2])))
