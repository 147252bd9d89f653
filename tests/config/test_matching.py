import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from sidecar.config.matching import MatchRule, domain_matches, domains_overlap, owns, reaches, without_port


@pytest.mark.parametrize(
    ("kind", "pattern", "hit", "miss"),
    [
        ("exact", "/a/b", "/a/b", "/a/b/c"),
        ("prefix", "/a", "/ab/c", "/b/a"),
        ("suffix", "/b", "/a/b", "/b/a"),
        ("contains", "a/b", "/xa/by", "/a/c"),
        ("regex", r"v\d+", "/api/v12/x", "/api/vx"),
    ],
)
def test_each_rule_type_tests_the_path(kind, pattern, hit, miss):
    rules = [MatchRule(match_rule_type=kind, match_rule_path=pattern)]
    assert reaches(rules, "host", hit)
    assert not reaches(rules, "host", miss)
    assert reaches([MatchRule(match_rule_type=kind)], "host", miss)


@pytest.mark.parametrize(
    ("pattern", "host", "expected"),
    [
        ("*", "", True),
        ("*.example.com", "A.b.Example.com:8443", True),
        ("*.example.com", "example.com", False),
        ("*.example.com", "badexample.com", False),
        ("api.*", "api.example.com", True),
        ("api.*", "apis.example.com", False),
        ("example.com", "example.com.evil", False),
        ("[::1]", "[::1]:8080", True),
    ],
)
def test_domains_are_tested_on_host_without_its_port(pattern, host, expected):
    assert domain_matches(pattern, without_port(host)) is expected


SEEDED = settings(derandomize=True, database=None, deadline=None)
WORDS = st.lists(st.sampled_from(["a", "b", "ab"]), min_size=1, max_size=3)
PATTERNS = st.builds(
    lambda form, words: form.format(".".join(words)), st.sampled_from(["{}", "*.{}", "{}.*", "*"]), WORDS
)


@SEEDED
@given(PATTERNS, PATTERNS, WORDS.map(".".join))
def test_patterns_that_share_a_host_overlap(one, other, host):
    assert domains_overlap(one, other) == domains_overlap(other, one)
    assert domains_overlap(one, other) >= (domain_matches(one, host) and domain_matches(other, host))


@SEEDED
@given(WORDS, WORDS)
def test_a_path_is_owned_by_whole_segments(server, request):
    assert owns("/" + "/".join(server), "/" + "/".join(request)) == (request[: len(server)] == server)
