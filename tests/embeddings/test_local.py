import asyncio
import os
import subprocess
import sys
import threading

import numpy as np
import pytest
from aiohttp import web

from sidecar.embeddings import Embedder, EmbeddingConfig, EmbeddingError, local
from tests.harness.loopback import LoopbackServer
from tests.harness.programs import free_port

TOOLS = ["send an email to a contact", "get the weather forecast for a city", "delete a file from disk"]
PROGRAM = """
import asyncio
from sidecar.embeddings import Embedder, EmbeddingConfig
print(len(asyncio.run(Embedder(EmbeddingConfig(provider="local")).embed_query("hello"))))
"""


@pytest.fixture
async def embedder():
    made = []

    def make(**settings):
        made.append(Embedder(EmbeddingConfig.model_validate({"provider": "local", **settings})))
        return made[-1]

    yield make
    for each in made:
        await each.close()


@pytest.fixture(scope="module")
def model_folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("models") / "all-MiniLM-L6-v2"
    subprocess.run([sys.executable, "-m", "sidecar.embeddings.download", folder], check=True)
    return folder


def run_without_a_hub(**env):
    env = {**os.environ, "MCP_SIDECAR_MODEL_PATH": "", "HF_ENDPOINT": f"http://127.0.0.1:{free_port()}", **env}
    env.pop("ORT_DISABLE_TELEMETRY", None)
    return subprocess.run([sys.executable, "-c", PROGRAM], env=env, capture_output=True, text=True)


async def test_the_default_model_finds_by_meaning(embedder):
    model = embedder()
    tools, query = await model.embed_documents(TOOLS), await model.embed_query("will it rain tomorrow?")
    assert tools.shape == (3, 384)
    np.testing.assert_allclose(np.linalg.norm(tools, axis=1), 1, atol=1e-5)
    assert np.argmax(tools @ query) == 1


async def test_a_vector_does_not_depend_on_its_batch(embedder):
    model = embedder()
    together = await model.embed_documents([*TOOLS, "long " * 10_000, "", "\ud83d"])
    np.testing.assert_array_equal(await asyncio.gather(*map(model.embed_query, TOOLS)), together[:3])
    assert np.isfinite(together).all()


async def test_closing_ends_the_threads(embedder):
    before, model = set(threading.enumerate()), embedder()
    await asyncio.gather(model.embed_query("one"), model.embed_documents(TOOLS))
    started = [thread for thread in set(threading.enumerate()) - before if thread.name.startswith("embedding")]
    await model.close()
    assert len(started) == 2
    assert not any(thread.is_alive() for thread in started)


async def test_a_reload_does_not_load_the_model_again(embedder):
    await embedder().warm()
    loads = local._shared_model.cache_info().misses
    await embedder(queryPrefix="changed: ").warm()
    assert local._shared_model.cache_info().misses == loads


async def test_a_folder_gives_the_same_vectors_as_the_hub(embedder, model_folder):
    from_folder, from_hub = embedder(modelPath=str(model_folder)), embedder()
    np.testing.assert_array_equal(await from_folder.embed_query("hello"), await from_hub.embed_query("hello"))
    assert from_folder.model_id == from_hub.model_id


async def test_a_folder_without_a_model_says_what_it_needs_and_heals(embedder, model_folder, tmp_path):
    model = embedder(modelPath=str(tmp_path / "model"))
    with pytest.raises(EmbeddingError, match=r"must hold tokenizer.json.*embedding.modelPath"):
        await model.warm()
    (tmp_path / "model").symlink_to(model_folder)
    assert len(await model.embed_query("hello")) == 384


async def test_wrong_dimensions_are_named(embedder):
    with pytest.raises(EmbeddingError, match=r"384 dimensions, but embedding.dimensions is 1024"):
        await embedder(dimensions=1024).embed_query("hello")


@pytest.mark.usefixtures("model_folder")
def test_a_cached_model_needs_no_hub():
    assert run_without_a_hub().stdout == "384\n"


def test_the_preset_folder_needs_no_hub_and_nothing_is_written(model_folder, tmp_path):
    files = set(model_folder.rglob("*"))
    # With its telemetry on, the ONNX runtime would keep a device id in the home folder.
    home = dict.fromkeys(("HOME", "XDG_CACHE_HOME", "HF_HOME"), str(tmp_path))
    assert run_without_a_hub(MCP_SIDECAR_MODEL_PATH=str(model_folder), **home).stdout == "384\n"
    assert set(model_folder.rglob("*")) == files
    assert not list(tmp_path.iterdir())


def test_a_first_run_downloads_from_a_plain_mirror(model_folder, tmp_path):
    class Mirror(LoopbackServer):
        async def handle(self, request):
            name = request.path.partition("/resolve/")[2].partition("/")[2]
            # The weights are under the last name that is tried.
            files = {"tokenizer.json": "tokenizer.json", "model.onnx": "onnx/model_quantized.onnx"}
            if name not in files:
                return web.Response(status=404)
            headers = {"X-Repo-Commit": "a" * 40, "ETag": f'"{len(name):040}"'}
            return web.Response(body=(model_folder / files[name]).read_bytes(), headers=headers)

    with Mirror() as mirror:
        run = run_without_a_hub(HF_HOME=str(tmp_path), HF_ENDPOINT=mirror.origin)
    assert run.stdout == "384\n", run.stderr


def test_a_failed_download_names_both_ways_out(tmp_path):
    message = run_without_a_hub(HF_HOME=str(tmp_path), HF_HUB_OFFLINE="1").stderr.splitlines()[-1]
    assert "HF_ENDPOINT" in message
    assert "embedding.modelPath" in message
