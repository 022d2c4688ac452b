"""Spares PoCL the declarations that a program does not use.

It parses 14,000 of OpenCL C's prototypes for every program, which takes it longer than to compile most of ours. Here a
program comes with the driver's own header instead, less the functions that it never names. A function keeps all its
overloads, so the program means the same. Tests that start a process still build theirs the usual way.
"""

import contextlib
import re
from functools import cache
from pathlib import Path

from dualnet.errors import BackendError
from dualnet_opencl.driver.programs import Programs

HEADER = Path("/usr/share/pocl/include/opencl-c.h")
_GUARD = "_OPENCL_H_"
_COMMENT = re.compile(r"/\*.*?\*/|//[^\n]*", re.DOTALL)
_DIRECTIVE_OR_PROTOTYPE = re.compile(r"\s*#(?:\\\n|[^\n])*|[^#;(){}]*?(\w+)\s*\([^#;]*;|[^#;]*;|[^#]+")


@cache
def _pieces():
    """The header's parts, each with the name of the function that it declares, if it does."""
    text = _COMMENT.sub("", HEADER.read_text()).replace(_GUARD, "SHORT_HEADER")
    text = text.replace('#include "', f'#include "{HEADER.parent}/')
    return [(match[0], match[1]) for match in _DIRECTIVE_OR_PROTOTYPE.finditer(text)]


def header_for(source):
    names = set(re.findall(r"\w+", source))
    names |= {f"{stem}{lanes}" for stem in re.findall(r"(\w+)\s*##", source) for lanes in (2, 3, 4, 8, 16)}
    return "".join(text for text, name in _pieces() if name is None or name in names) + "\n"


def install():
    build = Programs._build

    def build_quickly(self, key, name):
        if "PoCL" in self._device.platform.version:
            with contextlib.suppress(BackendError):  # a macro may put together a name that the text does not show
                source = (header_for("".join(key.source)), *key.source)
                return build(self, key._replace(source=source, options=(*key.options, f"-D{_GUARD}")), name)
        return build(self, key, name)

    if HEADER.exists():
        Programs._build = build_quickly
