"""The system calls that the standard library lacks."""

import ctypes
import os

PR_SET_PDEATHSIG = 1
PR_SET_DUMPABLE = 4
PR_SET_CHILD_SUBREAPER = 36
PR_SET_NO_NEW_PRIVS = 38
MS_NOSUID, MS_NODEV, MS_NOEXEC, MS_REC, MS_SLAVE = 2, 4, 8, 1 << 14, 1 << 19
_FALLOC_FL_KEEP_SIZE, _FALLOC_FL_PUNCH_HOLE = 1, 2
_CAPABILITY_VERSION_3 = 0x20080522

_libc = ctypes.CDLL(None, use_errno=True)
prctl, _mount, _capset = _libc.prctl, _libc.mount, _libc.capset


def mount(source: bytes, target: bytes, kind: bytes, flags: int, options: bytes = b"") -> None:
    _check_result(_mount(source, target, kind, ctypes.c_ulong(flags), options))


def punch_hole(descriptor: int, length: int) -> None:
    """Frees the first `length` bytes of a file. The rest keep their offsets."""
    fallocate = getattr(_libc, "fallocate64", None) or _libc.fallocate  # musl has only the second
    mode = _FALLOC_FL_KEEP_SIZE | _FALLOC_FL_PUNCH_HOLE
    _check_result(fallocate(descriptor, mode, ctypes.c_int64(0), ctypes.c_int64(length)))


def drop_capabilities() -> None:
    header = (ctypes.c_uint32 * 2)(_CAPABILITY_VERSION_3, 0)
    _check_result(_capset(header, (ctypes.c_uint32 * 6)()))


def _check_result(result: int) -> None:
    if result:
        raise OSError(number := ctypes.get_errno(), os.strerror(number))
