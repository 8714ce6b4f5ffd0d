"""Sends hints: through the mount where each index's file is known, and otherwise by running `foreread hint`.

No socket or pipe is kept open, so a forked worker inherits nothing that it could hold up or corrupt.
"""

from __future__ import annotations

import os
import shutil
import subprocess
import sysconfig
import tempfile
import threading
import warnings
from typing import Any

from ._stream import Stream

# An epoch waits this long for its hint, so that its first files are fetched in time. A hint that takes
# longer goes on in the background.
PATIENCE_SECONDS = 2
# Long enough to look up millions of paths.
TIMEOUT_SECONDS = 600


class HintWarning(UserWarning):
    """A hint did not reach foreread. Training goes on without it."""


class Sidecar:
    def __init__(self, path: bytes, files: list[bytes] | None, length: int | None) -> None:
        here = os.getcwdb()
        self._path = os.path.join(here, path)
        self._length = length
        self._files = [os.path.join(here, file) for file in files or []]
        self._has_list = False
        self._warned = False
        self._failure: str | None = None
        self._sender: threading.Thread | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_sender": None}

    def warn(self, reason: str) -> None:
        if not self._warned:
            self._warned = True
            warnings.warn(
                f"foreread gets no hints, so reads may be slower: {reason}", HintWarning, stacklevel=2
            )

    def open_stream(self) -> Stream | None:
        return Stream.open(self._files) if self._files else None

    def send(self, indices: list[int], stream: Stream | None) -> None:
        """Tries again at each epoch, since a sidecar may start late or restart."""
        if stream:
            stream.extend(indices, PATIENCE_SECONDS)
            # An older foreread takes hints only from the command.
            if not stream.has_failed:
                return
        if self._sender is None or not self._sender.is_alive():
            self._sender = threading.Thread(target=self._deliver, args=(indices,), daemon=True)
            self._sender.start()
            self._sender.join(PATIENCE_SECONDS)
        if self._failure:
            self.warn(self._failure)

    def _deliver(self, indices: list[int]) -> None:
        try:
            # A line cannot hold a name with a line break. The opens may still identify the list.
            if self._files and not self._has_list and not any(b"\n" in file for file in self._files):
                self._run(["--list", "-"], b"".join(file + b"\n" for file in self._files))
                self._has_list = True
            length = ["--len", str(self._length)] if self._length else []
            self._run(["--indices", "-", *length], "\n".join([*map(str, indices), ""]).encode())
        except (OSError, ValueError, subprocess.SubprocessError) as error:
            self._has_list = False
            self._failure = str(error)

    def _run(self, arguments: list[str], lines: bytes) -> None:
        with tempfile.TemporaryFile() as given, tempfile.TemporaryFile() as said:
            given.write(lines)
            given.seek(0)
            command = [_binary(), "hint", os.fsdecode(self._path), *arguments]
            done = subprocess.run(command, stdin=given, stdout=said, stderr=said, timeout=TIMEOUT_SECONDS)
            if done.returncode:
                said.seek(0)
                message = said.read(1000).decode(errors="replace").strip()
                raise OSError(message or f"`foreread hint` ended with status {done.returncode}")


def _binary() -> str:
    found = (
        os.environ.get("FOREREAD")
        or shutil.which("foreread", path=sysconfig.get_path("scripts"))
        or shutil.which("foreread")
    )
    if not found:
        raise OSError("the foreread command was not found; put it on PATH, or set FOREREAD to it")
    return found
