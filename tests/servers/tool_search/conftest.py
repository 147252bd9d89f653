import pytest

from tests.servers.tool_search.bench import DIMENSIONS, TOOLS, SharedHost, Subject, save


@pytest.fixture
def config(tmp_path, embedding_api):
    """The embedded store and the loopback embedding API."""
    vector = {"type": "milvus", "uri": str(tmp_path / "tools.db")}
    return {"vector": vector, "embedding": embedding_api.config(dimensions=DIMENSIONS)}


@pytest.fixture
def catalog_file(tmp_path):
    save(path := tmp_path / "tools.json", TOOLS)
    return path


@pytest.fixture
def source(catalog_file):
    return {"name": "file", "file": str(catalog_file)}


@pytest.fixture
async def build(config):
    """`build(**sections)` gives a Subject as a one-off command has it."""
    built = []

    def build(host=None, **sections):
        built.append(Subject({**config, **sections}, host or SharedHost(serving=False)))
        return built[-1]

    yield build
    for subject in built:
        await subject.close()


@pytest.fixture
def start(build):
    """`await start(**sections)` gives a Subject that is serving."""
    return lambda host=None, **sections: build(host or SharedHost(), **sections).serve()
