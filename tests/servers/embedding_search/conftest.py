import json

import numpy as np
import pytest

from sidecar.config import Limits
from sidecar.servers import Caller, Host
from sidecar.servers.embedding_search import EmbeddingSearch
from tests.harness.embedding_api import bag_of_words

libsql = pytest.importorskip("libsql", reason='needs libsql: pip install ".[turso]"')

DIMENSIONS = 30
WORDS = ["rust", "python", "compiler", "garden", "tomato", "soil", "guitar", "chord", "rhythm", "ocean", "tide"]
TEXTS = [" ".join(np.random.default_rng(n).choice(WORDS, 7)) + f" number{n}" for n in range(40)]
# How one vector is written: SQL, and its parameter.
FORMS = [
    ("?", lambda vector: json.dumps(vector.tolist())),
    ("?", lambda vector: json.dumps({"model": "m", "vector": vector.tolist()})),
    ("?", lambda vector: "\n " + json.dumps({"vector": vector.tolist()}, indent=1)),
    ("?", lambda vector: vector.tobytes()),
    ("vector64(?)", lambda vector: json.dumps(vector.tolist())),
]


class Store:
    """A database that something else filled."""

    def __init__(self, url, token=""):
        self.url, self.token = str(url), token

    def sql(self, statement, *parameters):
        connection = libsql.connect(self.url, auth_token=self.token, isolation_level=None)
        try:
            return connection.execute(statement, parameters).fetchall()
        finally:
            connection.close()

    def create(self, column="TEXT"):
        self.sql(
            "CREATE TABLE transcripts (id INTEGER PRIMARY KEY, episode_title TEXT, segment_text TEXT,"
            " start_time REAL, end_time REAL)"
        )
        self.sql(f"CREATE TABLE embeddings (id INTEGER PRIMARY KEY, transcript_id INTEGER, embedding {column})")

    def fill(self, *, indexed=False):
        self.create(f"F32_BLOB({DIMENSIONS})" if indexed else "TEXT")
        segments, rows, values = [], [], []
        for n, text in enumerate(TEXTS):
            sql, written = FORMS[3 if indexed else n % len(FORMS)]
            segments += [n + 1, f"Episode {n % 3}", text, n * 10.0, n * 10 + 9.5]
            rows.append(f"(?, ?, {sql})")
            values += [500 - n, n + 1, written(bag_of_words(text, DIMENSIONS))]
        self.sql(f"INSERT INTO transcripts VALUES {', '.join(['(?, ?, ?, ?, ?)'] * len(TEXTS))}", *segments)
        self.sql(f"INSERT INTO embeddings VALUES {', '.join(rows)}", *values)
        if indexed:
            self.sql("CREATE INDEX embeddings_vector_idx ON embeddings(libsql_vector_idx(embedding))")
            self.sql("REINDEX embeddings_vector_idx")

    def assert_nearest(self, found, question, limit=5, min_score=0.5):
        """Compare with numpy."""
        asked, stored = bag_of_words(question, DIMENSIONS), np.array([bag_of_words(t, DIMENSIONS) for t in TEXTS])
        scores = stored @ asked / np.linalg.norm(stored, axis=1) / np.linalg.norm(asked)
        best = sorted(scores[scores >= min_score], reverse=True)[:limit]
        assert best
        assert [match["similarity"] for match in found] == pytest.approx(best, abs=1e-5)
        for match in found:
            n = TEXTS.index(match["segment_text"])
            assert match == {
                "episode_title": f"Episode {n % 3}",
                "segment_text": TEXTS[n],
                "start_time": n * 10,
                "end_time": n * 10 + 9.5,
                "similarity": pytest.approx(scores[n], abs=1e-5),
            }


@pytest.fixture
def file_store(tmp_path):
    return Store(tmp_path / "my talks#1.db")


@pytest.fixture
def remote_store(sqld):
    store = Store(sqld.url, sqld.token)
    for table in ("embeddings", "transcripts"):
        store.sql(f"DROP TABLE IF EXISTS {table}")
    return store


@pytest.fixture(params=["file_store", "remote_store"])
def store(request):
    return request.getfixturevalue(request.param)


@pytest.fixture
def config_for(embedding_api):
    return lambda store, dimensions=DIMENSIONS, **database: {
        "database": {"url": store.url, "authToken": store.token, **database},
        "embedding": embedding_api.config(dimensions=dimensions),
    }


class Opened(EmbeddingSearch):
    async def ask(self, question, **arguments):
        result = await self.call("search_embeddings", {"question": question, **arguments}, Caller())
        [block] = result.body["content"]
        return json.loads(block["text"]) if block["text"].startswith("[") else block["text"]


@pytest.fixture
async def open_on(config_for):
    opened = []

    def make(store, limits=None, **settings):
        config = Opened.config_model.model_validate(config_for(store, **settings))
        opened.append(Opened(config, Host("talks", limits=Limits.model_validate(limits or {}))))
        return opened[-1]

    yield make
    for server in opened:
        await server.close()
