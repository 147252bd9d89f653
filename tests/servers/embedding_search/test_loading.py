import json
from pathlib import Path

import pytest

from sidecar.errors import Fault
from sidecar.servers import IndexRequest


def write(path, *texts, episode=None):
    named = {"episode_title": episode} if episode else {}
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps([{**named, "text": text, "start": n / 3, "end": n + 1} for n, text in enumerate(texts)]))
    return path


async def index(server, *paths, **options):
    return await server.index(IndexRequest([str(path) for path in paths], **options), lambda done, total: None)


def stored(store):
    sql = "SELECT segment_text FROM embeddings e LEFT JOIN transcripts t ON t.id = transcript_id ORDER BY start_time"
    texts = [text for (text,) in store.sql(sql)]
    assert store.sql("SELECT count(*) FROM transcripts") == [(len(texts),)]
    return texts


async def test_transcripts_are_loaded_once_and_found(store, open_on, embedding_api, tmp_path):
    texts = [f"it's word{n}; DROP TABLE other{n} third{n}" for n in range(450)]
    path, server, steps = write(tmp_path / "Pilot.json", *texts), open_on(store, dimensions=256), []
    report = await server.index(IndexRequest([str(path)]), lambda *step: steps.append(step))
    assert (report.summary, report.problems) == ("1 episode: 450 segments added, 0 unchanged, 0 removed.", [])
    assert steps[-1] == (450, 450)
    embedding_api.requests.clear()
    assert "0 segments added, 450 unchanged" in (await index(server, path, path)).summary
    assert embedding_api.requests == []
    assert stored(store) == texts
    for n in (0, 199, 200, 449):
        [match] = await server.ask(texts[n], min_score=0.9999)
        assert (match["episode_title"], match["segment_text"], match["end_time"]) == ("Pilot", texts[n], n + 1)
    store.sql("CREATE INDEX embeddings_vector_idx ON embeddings(libsql_vector_idx(embedding, 'max_neighbors=4'))")
    assert "1 segment added" in (await index(server, write(tmp_path / "Next.json", "more"))).summary


async def test_an_edit_replaces_its_segment_and_only_prune_removes_others(store, open_on, embedding_api, tmp_path):
    server, path = open_on(store), tmp_path / "Pilot.json"
    await index(server, write(path, "one", "twoo", "three"))
    embedding_api.embedded.clear()
    assert "1 stored segments of these episodes are not in" in (await index(server, write(path, "one", "two"))).summary
    assert (stored(store), embedding_api.embedded) == (["one", "two", "three"], ["two", "three", "twoo", "one"])
    assert "Cannot read" in (await index(server, path, tmp_path / "gone.srt", prune=True)).problems[0]
    assert "1 removed" in (await index(server, path, prune=True, dry_run=True)).summary
    assert stored(store) == ["one", "two", "three"]
    await index(server, path, prune=True)
    assert stored(store) == ["one", "two"]


async def test_an_episode_is_written_whole_or_not_at_all(store, open_on, tmp_path):
    store.create("TEXT CHECK (transcript_id != 3)")
    server, paths = open_on(store), [write(tmp_path / "a.json", "a"), write(tmp_path / "b.json", "b", "c")]
    with pytest.raises(Fault, match="CHECK constraint"):
        await index(server, *paths)
    assert stored(store) == ["a"]
    assert "1 segment added" in (await index(server, write(paths[1], "b"))).summary


async def test_a_segment_that_lost_its_embedding_gets_one(file_store, open_on, tmp_path):
    server, path = open_on(file_store), write(tmp_path / "a.json", "one", "two")
    await index(server, path)
    file_store.sql("DELETE FROM embeddings WHERE transcript_id = 1")
    await index(server, path)
    assert stored(file_store) == ["one", "two"]


async def test_a_refused_segment_is_reported_and_what_it_would_replace_stays(
    file_store, open_on, embedding_api, tmp_path
):
    embedding_api.forbidden, server = "taboo", open_on(file_store)
    await index(server, write(tmp_path / "a.json", "one", "two"))
    report = await index(server, write(tmp_path / "a.json", "taboo", "two", "three"))
    assert "a at 0 s: The embedding API" in report.problems[0]
    assert stored(file_store) == ["one", "two", "three"]


async def test_two_files_of_one_name_are_not_merged(file_store, open_on, tmp_path):
    paths = write(tmp_path / "1/talk.json", "first"), write(tmp_path / "2/talk.json", "second")
    assert "is also the episode talk" in (await index(open_on(file_store), *paths)).problems[0]
    assert stored(file_store) == ["first"]


@pytest.mark.parametrize(("start", "is_sequel"), [(0, False), (0.5, False), (1, True)])
async def test_a_later_run_replaces_another_recording_only_with_prune(file_store, open_on, tmp_path, start, is_sequel):
    server, other = open_on(file_store), tmp_path / "talk.json"
    await index(server, write(tmp_path / "1/talk.json", "first"))
    other.write_text(json.dumps([{"text": "second", "start": start, "end": start + 1}]))
    report = await index(server, other)
    assert ["The episode talk was skipped" in problem for problem in report.problems] == [True] * (not is_sequel)
    assert stored(file_store) == ["first", *["second"] * is_sequel]
    await index(server, other, prune=True)
    assert stored(file_store) == ["second"]


async def test_another_dimension_is_refused_before_anything_is_written(file_store, open_on, tmp_path):
    file_store.fill()
    with pytest.raises(Fault, match="vectors of 30 dimensions"):
        await index(open_on(file_store, dimensions=64), write(tmp_path / "a.json", "one"))
    assert len(stored(file_store)) == 40


async def test_another_model_of_the_same_length_is_noticed(store, open_on, tmp_path):
    store.fill()
    server = open_on(store)
    assert {finding.level for finding in await server.check()} == {"ok"}
    store.sql("UPDATE embeddings SET embedding = ?", json.dumps([1, -1] * 14 + [-9, -9]))
    store.sql("UPDATE embeddings SET embedding = 'broken' WHERE id = 500")
    assert ["another embedding model" in one.message for one in await server.check() if one.level == "error"] == [True]
    with pytest.raises(Fault, match="another embedding model"):
        await index(server, write(tmp_path / "a.json", "one"))
    assert len(stored(store)) == 40


async def test_a_dry_run_creates_and_embeds_nothing(file_store, open_on, embedding_api, tmp_path):
    report = await index(open_on(file_store), write(tmp_path / "a.json", "one", "two"), dry_run=True)
    assert "2 segments added" in report.summary
    assert not Path(file_store.url).exists()
    assert embedding_api.requests == []
