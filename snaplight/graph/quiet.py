"""Drops one of the log lines that TVM's C++ writes."""

from __future__ import annotations

import os
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_lock = threading.Lock()


@contextmanager
def without_scope_warnings() -> Iterator[None]:
    """Works around TVM, whose VM warns "Scope Saving" for every constant that it saves. Other lines pass."""
    with _lock, tempfile.TemporaryFile() as log, os.fdopen(os.dup(2), "wb") as stderr:
        sys.stderr.flush()
        os.dup2(log.fileno(), 2)
        try:
            yield
        finally:
            os.dup2(stderr.fileno(), 2)
            log.seek(0)
            stderr.writelines(line for line in log if b"Scope Saving:" not in line)
