"""Files in memory, to share with other processes."""

import ctypes
import os

_MFD_CLOEXEC = 1


def memfd_create(name: str) -> int:
    """As `os.memfd_create`, which a Python that is built for old systems lacks, as conda's is."""
    descriptor = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _MFD_CLOEXEC)
    if descriptor < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return descriptor
