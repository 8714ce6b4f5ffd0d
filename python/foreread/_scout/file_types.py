"""Which files a dataset reads whole, and which hold records. Files of one extension are taken to be alike."""

from __future__ import annotations

import os
import re
from dataclasses import dataclass

from .native import memory_file
from .paths import Place
from .probes import extension

# Fetching a file this small costs about as much as fetching a part of it.
SMALL_BYTES = 1 << 20
# Where the part that a sample reads cannot be foreseen, a file up to this size is fetched whole.
LARGE_BYTES = 64 << 20
MAX_STAND_IN_BYTES = 256 << 20
MAX_TYPES = 256


@dataclass
class FileType:
    is_whole: bool
    stand_in: bytes | None = None
    """The path of a copy that a call may read in place of any such file."""


class FileTypes:
    def __init__(self) -> None:
        self._types: dict[bytes, FileType] = {}
        self._stand_in_bytes = 0
        self.whole_up_to = SMALL_BYTES
        """For a type that has not been seen read."""

    def known(self, place: Place) -> FileType | None:
        return self._types.get(extension(place[1]))

    def of(self, place: Place) -> FileType:
        """The first file of a type costs a round trip."""
        if known := self.known(place):
            return known
        file_type = FileType(size_of(place) <= self.whole_up_to)
        if len(self._types) >= MAX_TYPES:
            return FileType(is_whole=True)
        self._types[extension(place[1])] = file_type
        return file_type

    def keep_stand_in(self, place: Place) -> None:
        file_type = self.of(place)
        size = size_of(place) if file_type.is_whole and not file_type.stand_in else 0
        if 0 < size <= MAX_STAND_IN_BYTES - self._stand_in_bytes:
            self._stand_in_bytes += size
            descriptor = memory_file()
            with open(os.path.join(*place), "rb") as file, open(descriptor, "wb", closefd=False) as copy:
                copy.write(file.read())
            file_type.stand_in = b"/proc/self/fd/%d" % descriptor


def size_of(place: Place) -> int:
    try:
        return os.stat(os.path.join(*place)).st_size
    except OSError:
        return 0


def without_companions(opened: list[Place]) -> list[Place]:
    """Drops the last files if they are named after the first. foreread finds those by itself."""
    count = len(opened)
    while count > 1 and _goes_with(opened[0][1], opened[count - 1][1]):
        count -= 1
    return opened[:count]


def _goes_with(sample: bytes, other: bytes) -> bool:
    """`a.jpg` and `a_mask.png`, `b7_left.png` and `b7_depth.png`, or `c/scan.nii` and `c/mask.nii`."""
    (directory, name), (other_directory, other_name) = os.path.split(sample), os.path.split(other)
    stem, other_stem = (os.path.splitext(each)[0] for each in (name, other_name))
    if other_name.startswith(stem) and not other_name[len(stem) :][:1].isalnum():
        return True
    numbered, other_numbered = (re.findall(rb"[^\W_]*\d[^\W_]*", each) for each in (stem, other_stem))
    shares_a_word = stem.split(b"_")[0] == other_stem.split(b"_")[0]
    return numbered == other_numbered and (shares_a_word if numbered else directory == other_directory)
