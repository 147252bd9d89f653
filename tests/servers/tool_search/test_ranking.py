import numpy as np
import pytest

from sidecar.servers.tool_search.ranking import hybrid
from sidecar.servers.tool_search.ranking.examples import ToolExamples
from sidecar.servers.tool_search.ranking.hybrid import HybridIndex, Question
from sidecar.servers.tool_search.ranking.keywords import example_words, tool_bag
from sidecar.servers.tool_search.ranking.order import above_the_rest, top_rows
from sidecar.servers.tool_search.ranking.terms import terms
from sidecar.servers.tool_search.ranking.vectors import SignCodes
from sidecar.servers.tool_search.tools.definitions import MAX_TOP_K


def ranked(tools, query, *, vectors=None, vector=None, comparable=None, limit=10):
    """`tools` maps names to descriptions. With no vector, only keywords count."""
    names = list(tools)
    vectors = np.zeros((len(names), 2), np.float32) if vectors is None else np.array(vectors, np.float32)
    bags = [tool_bag(name, description, "") for name, description in tools.items()]
    index = HybridIndex(names, bags, vectors, np.array(comparable or [True] * len(names)))
    question = Question(query, None if vector is None else np.array(vector, np.float32), limit, None)
    return [names[one.row] for one in index.rank([question])[0]]


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("list_pull-requests", ["list", "pull", "request"]),
        ("getHTTPStatus", ["get", "http", "status", "gethttpstatus"]),
        ("Please find the running PDFs", ["find", "run", "pdfs"]),
        ("查询天气API", ["查询", "询天", "天气", "api"]),
        ("ＰＤＦ 雨", ["pdf", "雨"]),
        ("the of 🙂", []),
    ],
)
def test_text_becomes_terms(text, expected):
    assert terms(text) == expected


@pytest.mark.parametrize(
    ("query", "first"),
    [("b___get", "b___get"), ("Get", "c___Get"), (" `do` ", "do"), ("A___GET", "a___get"), ("_x", "d____x")],
)
def test_an_exact_name_beats_any_score(query, first):
    tools = {"a___get": "", "b___get": "", "c___Get": "", "d____x": "", "do": "", "rival": "b get do x " * 5}
    assert ranked(tools, query, vectors=[[0, 1]] * 5 + [[1, 0]], vector=[1, 0])[0] == first


def test_meaning_finds_a_tool_that_shares_no_word():
    tools = {"a": "alpha", "b": "beta", "c": "gamma"}
    assert ranked(tools, "delta", vectors=[[0, 1], [1, 0], [0.6, 0.8]], vector=[1, 0]) == ["b", "c", "a"]


def test_a_vector_from_another_model_counts_for_nothing():
    tools = {"near": "", "stale": "", "far": ""}
    vectors, comparable = [[0.6, 0.8], [1, 0], [0, 1]], [True, False, True]
    assert ranked(tools, "x", vectors=vectors, vector=[1, 0], comparable=comparable) == ["near", "stale", "far"]


def test_chinese_is_found_by_keyword():
    tools = {"mail": "发送电子邮件", "weather": "查询城市的天气预报", "stock": "查询股票价格"}
    assert ranked(tools, "明天北京天气怎么样？") == ["weather"]


def test_a_name_that_the_query_covers_beats_one_with_words_to_spare():
    tools = {"archive_write_file": "Write a file, any file, by write", "write_file": "Stores text", "other": "x"}
    assert ranked(tools, "write a file")[0] == "write_file"


def test_each_clause_gets_its_best_tool_near_the_top():
    tools = {f"t{n}": "convert monthly revenue spreadsheet" + " chart quarterly" * (n == 0) for n in range(4)}
    tools |= {"post": "email boss"} | {f"filler{n}": f"email w{n}" for n in range(20)}
    joined = "convert monthly revenue spreadsheet chart quarterly{}email boss"
    assert ranked(tools, joined.format(" ")).index("post") == 4
    assert ranked(tools, joined.format(", and then ")).index("post") == 1


@pytest.mark.parametrize("size", [1, 31, 64, 287])
def test_a_query_gets_the_same_order_alone_and_in_a_batch(size):
    random = np.random.default_rng(0)
    vectors = np.tile(random.normal(size=(41, 96)).astype(np.float32), (7, 1))[:size]
    index = HybridIndex([f"t{n}" for n in range(size)], [b""] * size, vectors, np.ones(size, bool))
    questions = [Question("q", vector, 100, None) for vector in random.normal(size=(200, 96)).astype(np.float32)]
    for question, together in zip(questions, index.rank(questions), strict=True):
        assert [one.row for one in index.rank([question])[0]] == [one.row for one in together]


def test_ties_go_to_the_first_row_whatever_the_limit():
    tools = {f"t{n:03}": "twin words" for n in range(300)}
    vectors = [[0.6, 0.8]] * 300
    assert ranked(tools, "twin", vectors=vectors, vector=[1, 0], limit=100) == list(tools)[:100]
    assert ranked(tools, "twin", limit=3) == list(tools)[:3]


def unit(vectors):
    return (vectors / np.linalg.norm(vectors, axis=-1, keepdims=True)).astype(np.float32)


@pytest.mark.parametrize("size", [5, 300, 40_000])
@pytest.mark.parametrize("share", [0, 0.001, 0.5, 1])
def test_top_rows_are_those_of_a_full_sort(size, share):
    random = np.random.default_rng(0)
    allowed = random.random(size) < share
    # The last has its best rows just where the sample looks.
    for scores in (random.permutation(size), random.integers(3, size=size), 5 * (np.arange(size) % 1700 == 0)):
        expected = [row for row in np.argsort(-scores, kind="stable") if allowed[row] and scores[row] >= 1][:128]
        assert top_rows(scores.astype(np.float32), 128, allowed, floor=1).tolist() == sorted(expected)


@pytest.mark.parametrize(
    ("scores", "allowed", "expected"),
    [
        ([1, 4, 2, 3], None, [1, 3]),
        ([1, 4, 2], None, [1, 2]),
        ([1, 1], None, [0, 1]),
        ([2, 4, 2, 2], None, [1]),
        ([1, 4, 2, 3], [True, False, True, True], [2, 3]),
        ([1, 4, 2, 3], [True, False, False, False], [0]),
        ([1, 4], [False, False], []),
    ],
)
def test_the_two_above_the_rest_are_allowed_and_tie_with_no_other(scores, allowed, expected):
    rows = above_the_rest(np.array(scores, np.float32), 2, allowed and np.array(allowed))
    assert rows.tolist() == expected


@pytest.mark.parametrize("count", [3, 40_000])
@pytest.mark.parametrize("dimensions", [5, 64, 255, 256])
def test_a_distance_counts_every_differing_sign(dimensions, count):
    vectors = np.random.default_rng(0).standard_normal((count, dimensions), np.float32)
    distances = SignCodes(vectors, np.zeros(dimensions, np.float32)).distances(-vectors[0])
    assert distances[0] == dimensions
    assert distances.tolist() == ((vectors > 0) != (vectors[0] < 0)).sum(axis=1).tolist()


@pytest.fixture(scope="module")
def large():
    """Tools on 100 topics, whose words are as unevenly common as real ones. Also, queries for 60 of them."""
    random, size = np.random.default_rng(0), 12_000
    vectors = unit(random.normal(size=(100, 192))[random.integers(100, size=size)] + random.normal(size=(size, 192)))
    words = [[f"w{n}" for n in row] for row in random.zipf(1.3, (size, 16))]
    names = [f"s___t{n}" for n in range(size)]
    bags = [tool_bag(name, " ".join(some), "") for name, some in zip(names, words, strict=True)]
    asked = unit(vectors[:60] + random.normal(0, 0.1, (60, 192)))
    questions = [Question(" ".join(words[n][:10]), asked[n], 10, None) for n in range(60)]
    arguments = names, bags, vectors, np.ones(size, bool)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hybrid, "EXACT_UP_TO", size)
        exact = HybridIndex(*arguments)
    return exact, HybridIndex(*arguments), questions


@pytest.mark.parametrize("share", [None, 0.5, 0.002])
@pytest.mark.parametrize("with_vector", [True, False])
def test_a_scan_finds_what_exact_scores_do(large, share, with_vector):
    exact, scanning, questions = large
    allowed = share and np.random.default_rng(1).random(12_000) < share
    questions = [one._replace(allowed=allowed, vector=one.vector if with_vector else None) for one in questions]
    same = 0
    for wanted, found in zip(exact.rank(questions), scanning.rank(questions), strict=True):
        keywords = {hit.row: hit.keyword for hit in found}
        assert keywords[wanted[0].row] == pytest.approx(wanted[0].keyword, rel=1e-3)  # The commonest words count too.
        assert allowed is None or all(allowed[hit.row] for hit in found)
        same += len({hit.row for hit in found} & {hit.row for hit in wanted})
    assert same > 0.95 * 10 * len(questions)


def test_a_chinese_query_is_ranked_by_meaning_if_the_model_can_and_by_keyword_if_not():
    tools = {f"t{n}": "english words" for n in range(100)} | {f"zh{n}": "发送邮件" for n in range(8)}
    tools["zh0"] = "查询城市的天气预报历史"
    query, vectors = "查询城市的天气预报", np.random.default_rng(0).normal(size=(108, 64))
    assert ranked(tools, query, vectors=unit(vectors), vector=unit(vectors[7] + vectors[8] + vectors[9]))[0][0] == "t"
    vectors[100:] += 1  # To this model, all Chinese looks alike.
    assert ranked(tools, query, vectors=unit(vectors), vector=unit(vectors[105]))[0] == "zh0"
    assert ranked(tools, query) == ["zh0"]


def taught(vectors, query, examples, allowed=None):
    """Rank by vector. `examples` maps rows to the sum of their examples' vectors."""
    size = len(vectors)
    index = HybridIndex([f"t{n}" for n in range(size)], [b""] * size, vectors, np.ones(size, bool))
    by_row = {row: ToolExamples(b"", vector) for row, vector in examples.items()}
    return index.rank([Question("q", query, 10, allowed, index.index_examples(by_row, dict(enumerate(vectors))))])[0]


@pytest.mark.parametrize("dimensions", [128, 200, 1024])
def test_an_example_brings_up_a_tool_from_the_very_bottom_unless_it_is_hidden(dimensions):
    vectors = unit(np.random.default_rng(0).normal(size=(1000, dimensions)))
    query = unit(vectors[1] + vectors[2] - vectors[0])
    others = dict(enumerate(vectors[:200, ::-1]))
    best = taught(vectors, query, others | {0: 4 * query})[0]
    assert (best.row, best.semantic < -3, best.examples > 10) == (0, True, True)
    assert 0 not in [hit.row for hit in taught(vectors, query, others | {0: 4 * query}, np.arange(1000) > 0)]


def test_no_examples_push_the_best_matches_far_down():
    vectors = unit(np.random.default_rng(0).normal(size=(200, 128)))
    query = unit(1.2 * vectors[0] + 1.1 * vectors[1] + vectors[2])
    rivals = {row: (8 - row / 100) * query for row in range(10, 25)}
    rows = [hit.row for hit in taught(vectors, query, rivals | {0: -8 * query})]
    assert max(rows.index(row) - place for row, place in enumerate((2, 4, 6))) <= 0


def test_having_examples_is_no_advantage_in_itself():
    random = np.random.default_rng(0)
    vectors, style = unit(random.normal(size=(200, 128))), unit(random.normal(size=128))  # What all queries share.
    examples = {row: 4 * unit(vectors[row] + 2 * style) for row in range(100, 200)}
    assert [taught(vectors, unit(vectors[row] + 2 * style), examples)[0].row for row in range(20)] == list(range(20))


def test_a_rare_word_in_an_example_counts_however_common_the_other_words_are():
    size = 2000
    index = HybridIndex(
        [f"t{n}" for n in range(size)], [b""] * size, np.zeros((0, 2), np.float32), np.zeros(size, bool)
    )
    examples = {row: ToolExamples(example_words(["red green blue"]), None) for row in range(size - 1)}
    examples[size - 1] = ToolExamples(example_words(["mauve"]), None)
    question = Question("red green blue mauve", None, 1, None, index.index_examples(examples, {}))
    assert [hit.row for hit in index.rank([question])[0]] == [size - 1]


def test_with_examples_the_order_depends_on_neither_the_batch_nor_the_limit():
    random, size = np.random.default_rng(0), 600
    vectors = unit(random.normal(size=(size, 96)))

    def text():
        return " ".join(f"w{n}" for n in random.integers(20, size=6))

    names = [f"t{n}" for n in range(size)]
    index = HybridIndex(names, [tool_bag(name, text(), "") for name in names], vectors, np.ones(size, bool))
    by_row = {row: ToolExamples(example_words([text()]), 2 * vectors[row]) for row in range(0, size, 2)}
    examples = index.index_examples(by_row, dict(enumerate(vectors)))
    questions = [
        Question(text(), vector, MAX_TOP_K, allowed, some)
        for vector in (vectors[0], None, vectors[1])
        for allowed in (None, random.random(size) < 0.5)
        for some in (examples, None)
    ]
    for question, together in zip(questions, index.rank(questions), strict=True):
        alone = index.rank([question._replace(limit=10)])[0]
        assert len(together) == MAX_TOP_K
        assert [hit.row for hit in alone] == [hit.row for hit in together[:10]]
