"""A real Kubernetes API: etcd and kube-apiserver, with RBAC. No controller and no pod runs."""

import json
import secrets
import ssl
import subprocess
import urllib.error
import urllib.request
from contextlib import ExitStack, contextmanager

import pytest
import yaml

from tests.harness.programs import Process, free_port, program, wait_for

_COLLECTIONS = {"ConfigMap": "configmaps", "Secret": "secrets", "ServiceAccount": "serviceaccounts"}


def _run(command, *, check=True, **options):
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)
    assert done.returncode == 0 or not check, f"{done.args} failed:\n{done.stdout}{done.stderr}"
    return done


class Kube(Process):
    """`stop`, `kill`, `start` and `restart` act on the API server; etcd, and so the data, stays.

    A test that stops the server starts it again, since the session shares it: see `away`.
    """

    def __init__(self, folder):
        self.folder, port = folder, free_port()
        self.url, self._token = f"https://127.0.0.1:{port}", secrets.token_hex(16)
        self.certificate, key = folder / "tls.crt", folder / "tls.key"
        self.etcd = _etcd(folder)
        subject = ["-subj", "/CN=kube-test", "-addext", "subjectAltName=IP:127.0.0.1"]
        pair = ["-newkey", "rsa:2048", "-nodes", "-keyout", key, "-out", self.certificate]
        _run([program("openssl"), "req", "-x509", "-days", "2", *subject, *pair])
        (folder / "tokens.csv").write_text(f"{self._token},admin,admin,system:masters\n")
        flags = {
            "etcd-servers": f"http://127.0.0.1:{self.etcd.port}",
            "bind-address": "127.0.0.1",
            "advertise-address": "127.0.0.1",
            "secure-port": port,
            "endpoint-reconciler-type": "none",
            "service-cluster-ip-range": "10.96.0.0/16",
            "tls-cert-file": self.certificate,
            "tls-private-key-file": key,
            "token-auth-file": folder / "tokens.csv",
            "authorization-mode": "RBAC",
            "service-account-issuer": self.url,
            "service-account-key-file": key,
            "service-account-signing-key-file": key,
            # The cache needs progress notices, which an old etcd does not send.
            "watch-cache": "false",
            "profiling": "false",
        }
        command = [program("kube-apiserver"), *(f"--{name}={value}" for name, value in flags.items())]
        super().__init__(command, port=port, log_path=folder / "kube-apiserver.log")
        tls = urllib.request.HTTPSHandler(context=ssl.create_default_context(cafile=self.certificate))
        self._opener = urllib.request.build_opener(urllib.request.ProxyHandler({}), tls)
        self.kubeconfig = self._write_kubeconfig("admin", self._token)

    def request(self, method, path, body=None, *, token=None, content_type="application/json"):
        """Return the status and the text of one API call, made as the administrator unless `token` is given."""
        headers = {"Authorization": f"Bearer {token or self._token}", "Content-Type": content_type}
        data = None if body is None else json.dumps(body).encode()
        try:
            response = self._opener.open(
                urllib.request.Request(self.url + path, data, headers, method=method), None, 30
            )
        except urllib.error.HTTPError as error:
            response = error
        with response:
            return response.status, response.read().decode()

    def _api(self, method, path, body=None, **options):
        status, text = self.request(method, path, body, **options)
        assert status < 300, f"{method} {path}: {text}"
        return json.loads(text)

    def ready(self):
        try:
            return self.request("GET", "/readyz")[0] == 200
        except OSError:
            return False

    def stop(self):
        # On SIGTERM the server waits a minute for open watches.
        return self.kill()

    @contextmanager
    def away(self):
        self.kill()
        try:
            yield
        finally:
            self.start()

    def restart(self):
        self.kill()
        return self.start()

    def kubectl(self, *arguments, **options):
        cache = ["--cache-dir", self.folder / "kubectl"]
        return _run([program("kubectl"), "--kubeconfig", self.kubeconfig, *cache, *arguments], **options)

    def helm(self, *arguments, **options):
        return _run([program("helm"), "--kubeconfig", self.kubeconfig, *arguments], **options)

    def namespace(self, name=None):
        """Create a namespace if it is missing, with a fresh name by default, and return its name."""
        name = name or f"test-{secrets.token_hex(4)}"
        status, text = self.request("POST", "/api/v1/namespaces", {"metadata": {"name": name}})
        assert status in (201, 409), text
        return name

    def apply(self, *documents):
        """Create or update any objects, given as dicts or as YAML text."""
        texts = [document if isinstance(document, str) else yaml.safe_dump(document) for document in documents]
        self.kubectl("apply", "--server-side", "--force-conflicts", "-f", "-", input="\n---\n".join(texts))

    def _put(self, kind, namespace, name, fields):
        path = f"/api/v1/namespaces/{namespace}/{_COLLECTIONS[kind]}"
        body = {"metadata": {"name": name}, **fields}
        if self.request("GET", f"{path}/{name}")[0] == 404:
            return self._api("POST", path, body)
        return self._api("PUT", f"{path}/{name}", body)

    def put_configmap(self, namespace, name, document):
        """Set the data key `higress` to a document: a dict, or text."""
        text = document if isinstance(document, str) else yaml.safe_dump(document)
        return self._put("ConfigMap", namespace, name, {"data": {"higress": text}})

    def put_secret(self, namespace, name, values):
        """Replace a Secret's keys."""
        return self._put("Secret", namespace, name, {"stringData": values})

    def delete(self, kind, namespace, name):
        if kind in _COLLECTIONS:
            self._api("DELETE", f"/api/v1/namespaces/{namespace}/{_COLLECTIONS[kind]}/{name}")
        else:
            self.kubectl("delete", kind, name, "--namespace", namespace)

    def token(self, namespace, account):
        """A token of a ServiceAccount, which is created if it is missing."""
        accounts = f"/api/v1/namespaces/{namespace}/serviceaccounts"
        self.request("POST", accounts, {"metadata": {"name": account}})
        return self._api("POST", f"{accounts}/{account}/token", {"spec": {}})["status"]["token"]

    def kubeconfig_for(self, namespace, account):
        """The path of a kubeconfig that acts as a ServiceAccount."""
        return self._write_kubeconfig(f"{namespace}.{account}", self.token(namespace, account))

    def _write_kubeconfig(self, user, token):
        cluster = {"server": self.url, "certificate-authority": str(self.certificate)}
        document = {
            "apiVersion": "v1",
            "kind": "Config",
            "clusters": [{"name": "test", "cluster": cluster}],
            "users": [{"name": user, "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": user}}],
            "current-context": "test",
        }
        path = self.folder / f"{user}.kubeconfig"
        path.touch(0o600)
        path.write_text(yaml.safe_dump(document))
        return path

    def compact(self):
        """Forget all history, so that a watch started from any earlier version gets 410 Gone."""
        namespace = self.namespace("compaction")
        for _ in range(2):
            written = self.put_configmap(namespace, "tick", secrets.token_hex(4))
        body = {"revision": written["metadata"]["resourceVersion"], "physical": True}
        self._opener.open(f"http://127.0.0.1:{self.etcd.port}/v3/kv/compaction", json.dumps(body).encode(), 30).close()

    def expire_watches(self):
        """Send 410 Gone down every open watch that has seen no event since the history was compacted.

        The API server's etcd client resumes each watch from its last version when etcd returns, and finds it gone.
        """
        self.compact()
        self.etcd.kill()
        self.etcd.start()
        wait_for(lambda: self.request("GET", "/api/v1/namespaces/compaction")[0] == 200, "the API server to find etcd")

    def __enter__(self):
        with ExitStack() as stack:
            stack.enter_context(self.etcd)
            self.start()
            stack.pop_all()
        return self

    def __exit__(self, *_):
        self.kill()
        self.etcd.kill()


def _etcd(folder):
    port = free_port()
    clients, peers = f"http://127.0.0.1:{port}", f"http://127.0.0.1:{free_port()}"
    flags = {
        "data-dir": folder / "etcd",
        "listen-client-urls": clients,
        "advertise-client-urls": clients,
        "listen-peer-urls": peers,
        "initial-advertise-peer-urls": peers,
        "initial-cluster": f"default={peers}",
        "heartbeat-interval": 20,
        "election-timeout": 100,
    }
    command = [program("etcd"), *(f"--{name}={value}" for name, value in flags.items())]
    return Process(command, port=port, log_path=folder / "etcd.log")


@pytest.fixture(scope="session")
def kube(tmp_path_factory):
    with Kube(tmp_path_factory.mktemp("kube")) as server:
        yield server
