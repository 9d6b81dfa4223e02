"""Files that are whole or absent."""

from __future__ import annotations

import os
import uuid
from pathlib import Path

PARTIAL = ".partial"


def write_atomically(path: str | os.PathLike[str], content: bytes) -> None:
    """Write a file so that a kill or a full disk leaves whatever was there before."""
    path = Path(path).expanduser()
    partial = path.with_name(f".{path.name}.{uuid.uuid4().hex}{PARTIAL}")
    try:
        with partial.open("xb") as file:
            file.write(content)
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    except OSError as error:
        raise OSError(error.errno, error.strerror, str(path)) from None
    finally:
        partial.unlink(missing_ok=True)
