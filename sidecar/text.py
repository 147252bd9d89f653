"""Text for people: files as they save them, and counts as they say them."""

import codecs
from pathlib import Path

from sidecar.errors import Fault

__all__ = ["counted", "decode", "read_text"]

# UTF-32 comes first because its little-endian mark begins with UTF-16's.
_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)


def decode(data: bytes, where: str) -> str:
    """Decode UTF-8, or UTF-16 or 32 with a byte-order mark. Every line ending becomes a newline."""
    encoding = next((name for mark, name in _MARKS if data.startswith(mark)), "utf-8")
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise Fault(f"{where}, line {line}: the text is not {encoding.upper()}. Save the file as UTF-8.") from None
    # DOS editors end a file with Ctrl-Z.
    text = text.lstrip("\ufeff").rstrip("\x1a")
    if "\0" in text:
        raise Fault(f"{where} is binary, or UTF-16 without a byte-order mark. Save the file as UTF-8.")
    return text.replace("\r\n", "\n").replace("\r", "\n")


def read_text(path: Path, *, max_bytes: int) -> str:
    """Read and decode a file, refusing one over `max_bytes` without reading the rest."""
    try:
        with path.open("rb") as file:
            data = file.read(max_bytes + 1)
    except OSError as error:
        fix = f"Name its files, as in {path}/*" if path.is_dir() else "Check the path and its permissions"
        raise Fault(f"Cannot read {path}: {error.strerror}. {fix}.") from error
    if len(data) > max_bytes:
        raise Fault(f"{path} is larger than the limit of {max_bytes:,} bytes. Split it into smaller files.")
    return decode(data, str(path))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"
