"""Who is calling, and which tools they may see."""

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from fnmatch import translate
from functools import cached_property
from typing import Any


@dataclass(frozen=True)
class ToolFilter:
    """Glob patterns over tool names. `deny` beats `allow`; no `allow` means all. Hashable, so it can key a cache."""

    allow: tuple[str, ...] | None = None
    deny: tuple[str, ...] = ()

    def allows(self, tool: str) -> bool:
        allow, deny = self._patterns
        return (self.allow is None or allow.match(tool) is not None) and deny.match(tool) is None

    @cached_property
    def _patterns(self) -> tuple[re.Pattern[str], re.Pattern[str]]:
        allow, deny = (re.compile("|".join(map(translate, globs)) or "(?!)") for globs in (self.allow or (), self.deny))
        return allow, deny


@dataclass(frozen=True, slots=True)
class Caller:
    """One request's caller. The default is anonymous and may see everything."""

    name: str | None = None
    filter: ToolFilter | None = None
    headers: Mapping[str, str] = field(default_factory=dict)  # Over HTTP, look-ups ignore case.
    options: Mapping[str, str] = field(default_factory=dict)  # The query string of the server's URL.
    capabilities: Mapping[str, Any] | None = None  # The client's, in revisions that send them with each request.

    def allows(self, tool: str) -> bool:
        return self.filter is None or self.filter.allows(tool)
