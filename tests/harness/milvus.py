"""Milvus Lite over gRPC, and a real Milvus server with authentication. Both can be stopped and started again."""

import contextlib
import sys
import time
import uuid
from pathlib import Path

import pytest

from tests.harness.programs import TOOLS, Process, free_port, program


class Milvus(Process):
    username = password = ""

    def vector(self, table=None, **more):
        """The `vector` section for a collection of this server, by default one that no other test uses."""
        section = {"type": "milvus", "host": "127.0.0.1", "port": self.port}
        login = {"username": self.username, "password": self.password} if self.username else {}
        return {**section, **login, "tableName": table or f"tools_{uuid.uuid4().hex}", **more}

    def client(self):
        """Plain pymilvus, for a `with` block."""
        from pymilvus import MilvusClient

        return contextlib.closing(
            MilvusClient(f"http://127.0.0.1:{self.port}", self.username, self.password, timeout=10, dedicated=True)
        )

    def fill(self, table, rows, *, dimensions=None, content_length=8192, created_at=True, metric="IP", flush=False):
        """Create and load a collection as Higress's users do. A row has `id`, `content`, `metadata` and `vector`."""
        from pymilvus import DataType

        with self.client() as client:
            schema = client.create_schema()
            schema.add_field("id", DataType.VARCHAR, max_length=64, is_primary=True)
            schema.add_field("content", DataType.VARCHAR, max_length=content_length)
            schema.add_field("metadata", DataType.JSON)
            schema.add_field("vector", DataType.FLOAT_VECTOR, dim=dimensions or len(rows[0]["vector"]))
            if created_at:
                schema.add_field("created_at", DataType.INT64)
                rows = [{"created_at": int(time.time() * 1000), **row} for row in rows]
            client.create_collection(table, schema=schema)
            for start in range(0, len(rows), 1000):
                client.insert(table, rows[start : start + 1000])
            if flush:  # It takes seconds. A server uses its index only for 1,024 or more rows that are flushed.
                client.flush(table)
            index = client.prepare_index_params()
            index.add_index("vector", "HNSW", metric_type=metric, params={"M": 8, "efConstruction": 64})
            client.create_index(table, index)
            client.load_collection(table)


class MilvusLite(Milvus):
    def __init__(self, folder):
        port = free_port()
        command = [sys.executable, "-m", "milvus_lite", "server", "--host", "127.0.0.1", "--port", port]
        super().__init__([*command, "--data-dir", folder / "lite"], port=port, log_path=folder / "lite.log")


class MilvusServer(Milvus):
    """Milvus 2.3.5, in the network namespace of `popen.pid`, where it listens on port 19530."""

    username, password = "root", "Milvus"

    def __init__(self, folder):
        python = TOOLS / "milvus/bin/python"
        if not python.exists():
            pytest.skip(f"needs a Milvus server: make a venv at {TOOLS / 'milvus'} and pip install milvus==2.3.5 in it")
        program("unshare", "it is part of util-linux, on Linux only")
        port, data = free_port(), folder / "milvus"
        data.mkdir(exist_ok=True)
        script = Path(__file__).with_name("_milvus_server.py")
        # -P keeps this folder off the module path, where this file would shadow the package.
        super().__init__([python, "-P", script, port, data], port=port, log_path=folder / "milvus.log")

    def ready(self):
        if not super().ready():
            return False
        try:
            with self.client() as client:
                client.list_collections(timeout=2)
        except Exception:
            return False
        return True


@pytest.fixture(scope="session")
def milvus_lite(tmp_path_factory):
    with MilvusLite(tmp_path_factory.mktemp("lite")) as server:
        yield server


@pytest.fixture(scope="session")
def milvus_server(tmp_path_factory):
    with MilvusServer(tmp_path_factory.mktemp("milvus")) as server:
        yield server


@pytest.fixture(params=["lite", "server"])
def milvus(request):
    """Each of the two in turn: Lite accepts much that a server rejects."""
    return request.getfixturevalue(f"milvus_{request.param}")
