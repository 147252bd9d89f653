import pytest
from pydantic import ValidationError

from sidecar.servers.tool_search.config import ToolSearchConfig, VectorConfig

LOCAL = {"vector": {"type": "milvus", "uri": "tools.db"}, "embedding": {"provider": "local"}}


@pytest.mark.parametrize(
    ("address", "url"),
    [
        ({"host": "milvus", "port": "19530"}, "http://milvus:19530"),
        ({"host": " http://milvus/ ", "port": 19530}, "http://milvus:19530"),
        ({"host": "milvus:19530"}, "http://milvus:19530"),
        ({"host": "tcp://milvus:19530", "port": 19530}, "http://milvus:19530"),
        ({"host": "https://cloud.example", "port": 443}, "https://cloud.example:443"),
        ({"host": "::1", "port": 19530}, "http://[::1]:19530"),
        ({"uri": "https://cloud.example/", "host": "", "port": None}, "https://cloud.example"),
    ],
)
def test_an_address_is_read_however_it_is_typed(address, url):
    assert VectorConfig.model_validate({"type": "milvus", **address}).url == url


@pytest.mark.parametrize(
    ("vector", "message"),
    [
        ({"type": "qdrant", "host": "a", "port": 1}, "unsupported vector.type"),
        ({"port": 1}, "missing vector.host"),
        ({"host": "a"}, "missing vector.port"),
        ({"host": "a:2", "port": 1}, "differs from vector.port"),
        ({"host": "a/b", "port": 1}, "must be a host name"),
        ({"host": "a", "uri": "http://b"}, "both give an address"),
        ({"uri": "milvus:19530"}, "without a scheme"),
        ({"uri": "tools.db", "tableName": "my-tools"}, "letters, digits and underscores"),
    ],
)
def test_a_wrong_address_is_named(vector, message):
    with pytest.raises(ValidationError, match=message):
        VectorConfig.model_validate({"type": "milvus", **vector})


def test_the_embedded_store_lies_beside_the_file_that_names_it(tmp_path):
    assert ToolSearchConfig.model_validate(LOCAL, context={"folder": tmp_path}).vector.folder == tmp_path / "tools.db"


@pytest.mark.parametrize(
    ("sources", "message"),
    [
        ([{"name": "a", "file": "a"}, {"name": "a", "url": "http://a"}], "two sources are named a"),
        ([{"name": "a"}], "exactly one of"),
        ([{"name": "a", "file": "a", "url": "http://a"}], "exactly one of"),
        ([{"name": "a___b", "url": "http://a"}], "no ___"),
        ([{"name": "a_", "url": "http://a"}], "no _ at the end"),
        ([{"name": "a", "url": "npx some-server"}], "http:// or https://"),
        ([{"name": "a", "url": "http://a", "headers": {"X-Key": "one\ntwo"}}], "cannot be sent"),
        ([{"name": "a", "url": "http://a", "forwardHeaders": "Mcp-Session-Id"}], "caller's own connection"),
    ],
)
def test_a_wrong_source_is_named(sources, message):
    with pytest.raises(ValidationError, match=message):
        ToolSearchConfig.model_validate({**LOCAL, "sources": sources})
