"""Who may read the files that rowcall writes."""

import os
import stat
from contextlib import suppress
from pathlib import Path

PRIVATE_FILE, PRIVATE_FOLDER = 0o600, 0o700
_ACL = "system.posix_acl_access"


def mode_for_rows(folder: Path) -> int:
    """Stored rows are their owner's alone, unless the folder is set up for a group, with the setgid bit."""
    mode = folder.stat().st_mode
    return PRIVATE_FILE | (mode & 0o060 if mode & stat.S_ISGID else 0)


def keep_access(old: str | Path, new: str | Path) -> None:
    """Give a file the readers of the one that it is about to replace, if there is one."""
    try:
        before = os.stat(old)
    except FileNotFoundError:
        return
    mode = before.st_mode & 0o777
    try:
        if os.stat(new).st_gid != before.st_gid:
            os.chown(new, -1, before.st_gid)
    except OSError:  # the bits were meant for another group
        mode &= ~stat.S_IRWXG
    if hasattr(os, "getxattr"):  # with an access list, the group's bits are only a mask
        with suppress(OSError):
            os.removexattr(new, _ACL)  # which it may have from its folder
        with suppress(OSError):
            os.setxattr(new, _ACL, os.getxattr(old, _ACL))
    with suppress(OSError):  # some file systems have one mode for all their files
        os.chmod(new, mode)
