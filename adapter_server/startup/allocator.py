"""Makes the API process give the memory of large requests back to the system."""

import ctypes

# From glibc's malloc.h.
_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3


def return_large_buffers() -> None:
    """By default, glibc learns from one large body to keep such buffers, in each thread's heap."""
    mallopt = ctypes.CDLL(None).mallopt
    mallopt(_M_MMAP_THRESHOLD, 2**20)
    mallopt(_M_TRIM_THRESHOLD, 2**22)
