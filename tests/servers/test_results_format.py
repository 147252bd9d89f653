import json

from sidecar.servers.results_format import results_reply


def test_strings_hold_nothing_that_verl_would_take_for_structure():
    schema = json.dumps({"title": "It's", "results": [[1], ["\\]"]], "name": "工具"})
    text = results_reply("what's [new]", [("a'b]", schema), ("c", "")]).body["content"][0]["text"]
    assert json.loads(text) == {
        "query": "what's [new]",
        "results": [{"title": "a'b]", "content": schema}, {"title": "c", "content": ""}],
    }
    assert (text.count("'"), text.count("]"), text.count('"title":')) == (0, 1, 2)
