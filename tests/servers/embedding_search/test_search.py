import asyncio
import gc
import json
import os
import shutil
import signal
import threading
from pathlib import Path

import pytest

from sidecar.errors import Fault
from sidecar.servers import Caller, ToolFilter
from sidecar.servers.embedding_search import EmbeddingSearch
from sidecar.servers.embedding_search import server as server_module
from sidecar.servers.embedding_search.config import DatabaseConfig
from tests.harness.embedding_api import bag_of_words
from tests.harness.programs import eventually

QUESTION = "rust compiler rhythm"
MALFORMED = [
    *(None, 7, "", "oops", "[1, 2", "[]", "[1, 2, 3]", '{"vector": 3}', '{"other": []}', "{broken"),
    *(b"", b"\1\2\3", b"\0" * 120, b"\xff" * 120, b"\1" * 122, b"\1" * 120 + b"\x09"),
    *(json.dumps([odd] + [1] * 29) for odd in (None, "1", True, [1], float("nan"), 1e99)),
]


def add(store, embedding, sql="?"):
    store.sql("INSERT OR IGNORE INTO transcripts VALUES (900, 'Extra', 'extra', 0, 1)")
    store.sql(f"INSERT INTO embeddings (transcript_id, embedding) VALUES (900, {sql})", embedding)


@pytest.mark.parametrize("indexed", [False, True])
async def test_similarities_match_numpy(store, open_on, indexed):
    store.fill(indexed=indexed)
    server = open_on(store)
    store.assert_nearest(await server.ask(QUESTION), QUESTION)
    store.assert_nearest(await server.ask(QUESTION, limit=50, min_score=0), QUESTION, 50, 0)
    store.assert_nearest(await server.ask(QUESTION, limit="2", min_score=None), QUESTION, 2)
    assert await server.ask(QUESTION, min_score=1) == "No matching transcript segments found."
    assert server.health().details == {"segments": 40, "malformedRows": 0, "vectorIndex": indexed}


async def test_the_index_is_used_while_it_exists(store, open_on, monkeypatch):
    store.fill(indexed=True)
    server, statements = open_on(store), []
    await server.start()
    read = server._database.read
    monkeypatch.setattr(
        server._database, "read", lambda *arguments: statements.append(arguments[1]) or read(*arguments)
    )
    await server.ask(QUESTION)
    assert ["vector_top_k" in sql for sql in statements] == [True]
    store.sql("DROP INDEX embeddings_vector_idx")
    store.assert_nearest(await server.ask(QUESTION), QUESTION)


async def test_an_index_that_lacks_rows_is_not_trusted(remote_store, open_on):
    remote_store.fill(indexed=True)
    remote_store.sql("DROP INDEX embeddings_vector_idx")
    remote_store.sql("CREATE INDEX embeddings_vector_idx ON embeddings(libsql_vector_idx(embedding))")
    server = open_on(remote_store)
    remote_store.assert_nearest(await server.ask(QUESTION), QUESTION)
    assert "40 embeddings that are not in its vector index" in server.health().warnings[0]
    remote_store.sql("REINDEX embeddings_vector_idx")
    assert "searched through embeddings_vector_idx" in (await server.check())[-1].message


async def test_malformed_rows_are_skipped_and_counted(store, open_on):
    store.fill()
    server = open_on(store)
    await server.ask(QUESTION)
    for embedding in MALFORMED:
        add(store, embedding)
    store.assert_nearest(await server.ask(QUESTION, limit=50, min_score=0), QUESTION, 50, 0)
    result = await server.call("search_embeddings", {"question": QUESTION}, Caller())
    assert result.body["_meta"] == {"mcp-sidecar/skippedRows": len(MALFORMED)}
    health = server.health()
    assert (health.state, health.tools) == ("serving", 40)
    assert f"skip: {len(MALFORMED)} (id 501, 502" in health.warnings[0]
    store.sql("UPDATE embeddings SET embedding = ? WHERE id = 501", bag_of_words("mended", 30).tobytes())
    assert (await server.ask("mended"))[0]["segment_text"] == "extra"


@pytest.mark.parametrize("kind", ["vector32", "vector64", "vector16", "vectorb16", "vector8"])
async def test_each_type_of_blob_is_read(file_store, open_on, kind):
    file_store.create()
    add(file_store, json.dumps(bag_of_words("hello", 30).tolist()), f"{kind}(?)")
    file_store.sql("UPDATE transcripts SET segment_text = 'hello'")
    server = open_on(file_store)
    assert (await server.ask("hello"))[0]["similarity"] == pytest.approx(1, abs=0.01)
    assert [finding.level for finding in await server.check()] == ["ok", "ok"]


async def test_lost_segments_and_broken_text_do_not_spoil_a_search(store, open_on):
    store.fill()
    store.sql("INSERT INTO embeddings VALUES (1, 12345, ?)", bag_of_words("zebra", 30).tobytes())
    add(store, bag_of_words("zebra", 30).tobytes())
    store.sql("UPDATE transcripts SET segment_text = CAST(x'636166e9' AS TEXT), end_time = NULL WHERE id = 900")
    [match] = await open_on(store).ask("zebra", limit=1)
    assert (match["segment_text"], match["end_time"]) == ("caf\ufffd", None)


async def test_a_smaller_file_copied_over_the_open_one_is_served(file_store, open_on, tmp_path):
    file_store.fill()
    server, small = open_on(file_store), type(file_store)(tmp_path / "small.db")
    assert len(await server.ask("zebra", min_score=0)) == 5
    small.create()
    add(small, bag_of_words("zebra", 30).tobytes())
    shutil.copyfile(small.url, file_store.url)
    assert [match["similarity"] for match in await server.ask("zebra", min_score=0)] == [pytest.approx(1)]


async def test_an_empty_table_finds_nothing(store, open_on):
    store.create()
    store.sql("INSERT INTO transcripts VALUES (1, 'Episode', 'never embedded', 0, 1)")
    server = open_on(store)
    assert await server.ask(QUESTION, min_score=0) == "No matching transcript segments found."
    assert "holds no embeddings" in server.health().warnings[0]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        *(({"question": bad}, "question is required") for bad in (None, " ", 7)),
        *(
            ({"question": "q", "limit": bad}, "limit must be a number from 1 to 50")
            for bad in (0, 51, True, [], 10**400)
        ),
        *(({"question": "q", "min_score": bad}, "min_score must be .* 0 to 1") for bad in (-0.1, 1.1, "nan", "high")),
        ({"question": "q" * 40_000}, "limits.maxQueryChars"),
    ],
)
async def test_a_bad_argument_is_named_before_any_backend_is_asked(
    file_store, open_on, embedding_api, arguments, message
):
    with pytest.raises(Fault, match=message):
        await open_on(file_store).call("search_embeddings", arguments, Caller())
    assert embedding_api.requests == []


async def test_a_missing_file_is_not_created_and_is_served_once_it_appears(file_store, open_on, monkeypatch):
    monkeypatch.setattr(server_module, "_PROBE_SECONDS", 0.1)
    server = open_on(file_store)
    with pytest.raises(Fault, match="does not exist"):
        await server.ask(QUESTION)
    assert not Path(file_store.url).exists()
    assert server.health().state == "degraded"
    file_store.fill()
    written = Path(file_store.url).read_bytes()
    running = asyncio.create_task(server.run())
    await eventually(lambda: server.health().tools == 40)
    running.cancel()
    await server.ask(QUESTION)
    assert Path(file_store.url).read_bytes() == written


async def test_the_status_heals_with_no_search_when_the_embedding_api_does(
    file_store, open_on, embedding_api, monkeypatch
):
    file_store.fill()
    server, embedding_api.status = open_on(file_store), 503
    await server.start()
    assert "is failing" in server.health().reason
    monkeypatch.setattr(server_module, "_PROBE_SECONDS", 0.01)
    running, embedding_api.status = asyncio.create_task(server.run()), None
    await eventually(lambda: server.health().state == "serving")
    running.cancel()


async def test_a_replaced_file_is_opened_again(file_store, open_on, tmp_path):
    file_store.create()
    server = open_on(file_store)
    await server.ask(QUESTION)
    (newer := type(file_store)(tmp_path / "newer.db")).fill()
    os.replace(newer.url, file_store.url)
    file_store.assert_nearest(await server.ask(QUESTION), QUESTION)


async def test_missing_tables_and_columns_are_named(store, open_on):
    store.sql("CREATE TABLE transcripts (id INTEGER PRIMARY KEY, words TEXT)")
    with pytest.raises(Fault, match="has no table embeddings"):
        await open_on(store).ask(QUESTION)
    store.sql("CREATE TABLE embeddings (id INTEGER PRIMARY KEY, transcript_id, embedding)")
    with pytest.raises(Fault, match="no such column: episode_title"):
        await open_on(store).ask(QUESTION)


@pytest.mark.parametrize("indexed", [False, True])
async def test_a_model_of_another_dimension_is_named(file_store, open_on, indexed):
    file_store.fill(indexed=indexed)
    server, message = open_on(file_store, dimensions=64), "vectors of 30 dimensions, but the embedding model gives 64"
    await server.start()
    assert message in server.health().reason
    with pytest.raises(Fault, match=message):
        await server.ask(QUESTION)


async def test_check_names_a_wrong_token_and_a_wrong_key(remote_store, open_on, embedding_api):
    server = open_on(remote_store, authToken="not-the-right-token")
    embedding_api.key = "sk-another-key"
    errors = " ".join(finding.message for finding in await server.check() if finding.level == "error")
    assert "rejected the token. Check database.authToken" in errors
    assert "rejected the key" in errors
    assert "not-the-right-token" not in errors


async def test_a_server_that_restarts_or_hangs_is_reconnected(remote_store, sqld, open_on):
    remote_store.fill()
    server = open_on(remote_store)
    await server.ask(QUESTION)
    sqld.kill()
    sqld.start()
    remote_store.assert_nearest(await server.ask(QUESTION), QUESTION)
    sqld.kill()
    try:
        with pytest.raises(Fault, match="cannot be reached"):
            await server.ask(QUESTION)
    finally:
        sqld.start()
    hasty = open_on(remote_store, limits={"searchSeconds": 0.3})
    await hasty._embedder.embed_query(QUESTION)
    sqld.popen.send_signal(signal.SIGSTOP)
    try:
        with pytest.raises(Fault, match=r"database .* did not answer within 0.3 s \(limits.searchSeconds\)"):
            await hasty.ask(QUESTION)
    finally:
        sqld.popen.send_signal(signal.SIGCONT)
    remote_store.assert_nearest(await server.ask(QUESTION), QUESTION)
    assert server.health().state == "serving"


async def test_concurrent_searches_share_a_pool_that_closes_whole(file_store, open_on):
    def held():
        gc.collect()
        threads = [thread for thread in threading.enumerate() if not thread.name.startswith("asyncio_")]
        return len(asyncio.all_tasks()), len(threads), len(os.listdir("/dev/fd"))

    file_store.fill()
    before, server = held(), open_on(file_store, poolSize=2)
    questions = [f"garden soil number{n}" for n in range(30)]
    for question, found in zip(
        questions, await asyncio.gather(*(server.ask(q, min_score=0) for q in questions)), strict=True
    ):
        file_store.assert_nearest(found, question, min_score=0)
    workers = list(server._database._workers)
    assert len(workers) == 2
    await server.close()
    assert all(worker.returncode is not None for worker in workers)
    await eventually(lambda: all(map(int.__le__, held(), before)), seconds=10)


async def test_explain_shows_scores_and_heeds_the_caller(file_store, open_on):
    file_store.fill()
    server = open_on(file_store)
    file_store.assert_nearest([hit.item for hit in (await server.explain(QUESTION, 3, Caller())).hits], QUESTION, 3)
    assert "under the default min_score" in (await server.explain("😀", None, Caller())).note
    assert not (await server.explain(QUESTION, 3, Caller("nobody", ToolFilter(allow=())))).hits


@pytest.mark.parametrize(
    ("written", "url"),
    [
        ("libsql://db.turso.io/", "https://db.turso.io"),
        ("libsql://localhost:8080?tls=0", "http://localhost:8080"),
        ("wss://db.turso.io?authToken=a-long-token", "https://db.turso.io"),
        (" talks.db ", "/config/talks.db"),
        ("file:talks.db", "/config/talks.db"),
        ("file:///data/my%20talks.db", "/data/my talks.db"),
    ],
)
def test_a_database_url_may_be_written_as_other_clients_take_it(written, url):
    config = DatabaseConfig.model_validate({"url": written}, context={"folder": Path("/config")})
    assert config.url == url
    assert bool(config.auth_token) == ("authToken" in written)


def test_the_variables_of_the_original_make_a_config():
    environ = {"TURSO_URL": "libsql://db.turso.io", "TURSO_AUTH_TOKEN": "a-long-token", "VOYAGE_API_KEY": "pa-long-key"}
    embedding = EmbeddingSearch.config_from_environment(environ)["embedding"]
    assert (embedding["model"], embedding["baseURL"]) == ("voyage-01", "https://api.voyageai.com/v1")
    assert EmbeddingSearch.config_from_environment({**environ, "VOYAGE_MODEL": "m"})["embedding"]["model"] == "m"
    assert EmbeddingSearch.config_from_environment({}) is None
    with pytest.raises(Fault, match="also set TURSO_AUTH_TOKEN and VOYAGE_API_KEY"):
        EmbeddingSearch.config_from_environment({"TURSO_URL": "libsql://db.turso.io"})
