"""Exits with the reason if the pinned packages have no wheels for the Python that runs this.

PyTorch sets most of the limits. Old Pythons run this file too, so it has nothing newer than 3.8.
"""

from __future__ import annotations

import platform
import re
import sys
import sysconfig

OLDEST_PYTHON, NEWEST_PYTHON = (3, 11), (3, 14)
OLDEST_GLIBC = (2, 28)
OLDEST_MACOS = (14,)


def obstacle() -> str | None:
    """Return what this Python or its system is, if that is not supported."""
    system, machine = platform.system(), platform.machine()
    if not OLDEST_PYTHON <= sys.version_info[:2] <= NEWEST_PYTHON:
        return f"is Python {sys.version_info[0]}.{sys.version_info[1]}"
    if platform.python_implementation() != "CPython":
        return f"is {platform.python_implementation()}"
    if sysconfig.get_config_var("Py_GIL_DISABLED"):
        return "is a free-threaded build"
    if system == "Darwin":
        release = platform.mac_ver()[0]
        if machine != "arm64":
            return "is built for Intel Macs"
        return f"runs on macOS {release}" if _numbers(release) < OLDEST_MACOS else None
    if system != "Linux" or machine not in ("x86_64", "aarch64"):
        return f"runs on {system} {machine}"
    if sys.maxsize < 2**32:
        return "is a 32-bit build"
    library, release = platform.libc_ver()
    if library != "glibc":
        return "runs on a Linux without glibc"
    return f"runs on glibc {release}" if _numbers(release) < OLDEST_GLIBC else None


def _numbers(version: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", version)))


if __name__ == "__main__":
    if reason := obstacle():
        print(reason)
        sys.exit(1)
