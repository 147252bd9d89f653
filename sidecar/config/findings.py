"""What `check`, `/status` and the log report about a configuration."""

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    """A sentence that names the path or key, the cause and the fix. Level `ok` says what was found to work."""

    level: Literal["ok", "warning", "error"]
    message: str
