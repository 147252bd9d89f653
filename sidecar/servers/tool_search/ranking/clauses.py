"""Splitting a query that asks for several things."""

import re

from sidecar.servers.tool_search.ranking.keywords import KIND, NAME_WORD, query_keys
from sidecar.servers.tool_search.ranking.terms import terms

_JOIN = re.compile(r"[.?!;]\s|[。？！；\n]|, and\b| \+ | (?:and then|then|also|as well as|after that)\b")
_MOST_CLAUSES, _FEWEST_TERMS = 8, 2
_MOST_TERMS = 1000


def read_query(text: str) -> tuple[list[int], list[set[int]]]:
    """The query's keys, each once and those of names last; and the keys of each clause, if there are several."""
    every: list[int] = []
    clauses: list[set[int]] = []
    room = _MOST_TERMS
    for piece in _JOIN.split(text):
        found = terms(piece)[:room]
        every += (keys := query_keys(found))
        if len(found) >= _FEWEST_TERMS and len(clauses) < _MOST_CLAUSES:
            clauses.append(set(keys))
        if not (room := room - len(found)):
            break
    return sorted(dict.fromkeys(every), key=is_name_word), clauses if len(clauses) > 1 else []


def is_name_word(key: int) -> bool:
    return key & KIND == NAME_WORD
