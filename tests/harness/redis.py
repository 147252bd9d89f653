"""A real Redis."""

import pytest

from tests.harness.programs import Process, free_port, program


class Redis(Process):
    def __init__(self, folder, *options, port=None):
        port = port or free_port()
        command = [program("redis-server"), "--bind", "127.0.0.1", "--port", port, "--save", "", "--dir", folder]
        super().__init__([*command, *options], port=port, log_path=folder / f"redis-{port}.log")
        self.address = f"127.0.0.1:{port}"


@pytest.fixture
def redis(tmp_path):
    with Redis(tmp_path) as server:
        yield server
