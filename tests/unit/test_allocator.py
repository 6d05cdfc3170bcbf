"""Whether a freed buffer goes back to the system. Each case needs a process of its own."""

import os
import subprocess
import sys

import pytest

_PROGRAM = """
import ctypes, sys
from adapter_server.startup.allocator import return_large_buffers

if sys.argv[1] == "True":
    return_large_buffers()
bytearray(2**24)  # A first large body, from which glibc learns.
body = bytearray(2**23)
middle = ctypes.addressof(ctypes.c_char.from_buffer(body, 2**22))
del body
ranges = (line.split()[0].split("-") for line in open("/proc/self/maps"))
print(any(int(start, 16) <= middle < int(end, 16) for start, end in ranges))
"""


@pytest.mark.parametrize(("is_set", "is_kept"), [(False, True), (True, False)])
def test_a_large_body_stays_mapped_only_by_glibcs_default(is_set, is_kept):
    env = {name: value for name, value in os.environ.items() if not name.startswith("MALLOC_")}
    command = [sys.executable, "-c", _PROGRAM, str(is_set)]
    said = subprocess.check_output(command, text=True, env=env)
    assert said.strip() == str(is_kept)
