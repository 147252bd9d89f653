"""A real libSQL server, which asks for a token as Turso does."""

import base64

import pytest

from tests.harness.programs import Process, free_port, program
from tests.harness.service import fetch


class Sqld(Process):
    def __init__(self, folder):
        import jwt
        from cryptography.hazmat.primitives.asymmetric.ed25519 import Ed25519PrivateKey

        key, port = Ed25519PrivateKey.generate(), free_port()
        self.token = jwt.encode({}, key, algorithm="EdDSA")
        self.url = f"http://127.0.0.1:{port}"
        public = base64.urlsafe_b64encode(key.public_key().public_bytes_raw()).decode().rstrip("=")
        command = [program("sqld", "run .ci/run"), "--http-listen-addr", f"127.0.0.1:{port}", "-d", folder / "sqld"]
        super().__init__(command, port=port, log_path=folder / "sqld.log", env={"SQLD_AUTH_JWT_KEY": public})

    def ready(self):
        return super().ready() and fetch(f"{self.url}/health")[0] == 200


@pytest.fixture(scope="session")
def sqld(tmp_path_factory):
    with Sqld(tmp_path_factory.mktemp("sqld")) as server:
        yield server
