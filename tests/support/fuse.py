"""A real FUSE mount over a folder, with the habits of mounts that stand for a bucket.

It speaks the kernel's protocol itself, in a process of its own, and needs the right to mount.
"""

import contextlib
import ctypes
import errno
import json
import os
import stat
import struct
import subprocess
import sys

_OPERATIONS = {
    **{1: "lookup", 3: "getattr", 4: "setattr", 9: "mkdir", 10: "unlink", 11: "rmdir"},
    **{12: "rename", 14: "open", 15: "read", 16: "write", 17: "statfs", 18: "release"},
    **{20: "fsync", 25: "flush", 26: "init", 27: "opendir", 28: "readdir", 29: "releasedir"},
    **{31: "getlk", 32: "setlk", 33: "setlk", 35: "create"},
}
_UNANSWERED = (2, 36, 42)  # Forgetting nodes, and interrupts.
_REQUEST = struct.Struct("<IIQQIIII")


def refuse(number):
    raise OSError(number, "")


class Filesystem:
    """A file is written once, in order, by the handle that made it. It has no links or modes."""

    def __init__(self, root, refusal=errno.EOPNOTSUPP, late=False, renames="all", locks=True):
        """`refusal` answers a write out of order: at once, or if `late`, when it is closed."""
        self.root, self.refusal, self.late, self.renames = root, refusal, late, renames
        self.locks = locks
        self.paths = {1: root}
        self.ends = {}  # Of each handle that writes; None once it takes no more.
        self.spoiled, self.listings = set(), {}

    def _child(self, node, name):
        return os.path.join(self.paths[node], os.fsdecode(name.partition(b"\0")[0]))

    def _attributes(self, path):
        it = os.lstat(path)
        times = divmod(it.st_mtime_ns, 10**9)
        numbers = (it.st_ino, it.st_size, it.st_blocks, *[times[0]] * 3, *[times[1]] * 3)
        return struct.pack("<6Q10I", *numbers, it.st_mode, 1, 0, 0, 0, 4096, 0)

    def _entry(self, path):
        attributes = self._attributes(path)
        node = next((node for node, it in self.paths.items() if it == path), len(self.paths) + 1)
        self.paths[node] = path
        return struct.pack("<4Q2I", node, 0, 0, 0, 0, 0) + attributes

    def _forget(self, path):
        self.paths = {node: "" if it == path else it for node, it in self.paths.items()}

    def init(self, node, body):
        big_writes, own_flock = 1 << 5, 0 if self.locks else 1 << 10
        flags = big_writes | own_flock
        return struct.pack("<4I2H2I", 7, 31, 128 << 10, flags, 0, 0, 128 << 10, 1).ljust(64, b"\0")

    def lookup(self, node, body):
        return self._entry(self._child(node, body))

    def getattr(self, node, body):
        if not self.paths[node]:  # Removed, and still open.
            return struct.pack("<Q2I6Q10I", *[0] * 12, stat.S_IFREG, *[0] * 6)
        return bytes(16) + self._attributes(self.paths[node])

    def setattr(self, node, body):
        refuse(errno.EPERM)

    def mkdir(self, node, body):
        os.mkdir(path := self._child(node, body[8:]))
        return self._entry(path)

    def unlink(self, node, body):
        os.unlink(path := self._child(node, body))
        self._forget(path)

    def rmdir(self, node, body):
        os.rmdir(path := self._child(node, body))
        self._forget(path)

    def rename(self, node, body):
        old, new = body[8:].split(b"\0")[:2]
        old, new = self._child(node, old), self._child(struct.unpack_from("<Q", body)[0], new)
        if self.renames == "nothing" or (self.renames == "files" and os.path.isdir(old)):
            refuse(errno.ENOSYS)
        os.rename(old, new)
        self._forget(new)
        for number, path in self.paths.items():
            if f"{path}/".startswith(f"{old}/"):
                self.paths[number] = new + path.removeprefix(old)

    def create(self, node, body):
        handle = os.open(path := self._child(node, body[16:]), os.O_WRONLY | os.O_CREAT, 0o644)
        self.ends[handle] = 0
        return self._entry(path) + struct.pack("<Q2I", handle, 0, 0)

    def open(self, node, body):
        if struct.unpack_from("<I", body)[0] & os.O_ACCMODE != os.O_RDONLY:
            refuse(self.refusal)
        return struct.pack("<Q2I", os.open(self.paths[node], os.O_RDONLY), 0, 0)

    def read(self, node, body):
        handle, offset, size = struct.unpack_from("<2QI", body)
        with open(f"{self.root}.reads", "a") as log:
            print(offset, file=log)
        return os.pread(handle, size, offset)

    def write(self, node, body):
        handle, offset, size = struct.unpack_from("<2QI", body)
        if self.ends[handle] == offset and handle not in self.spoiled:
            self.ends[handle] += os.pwrite(handle, body[40 : 40 + size], offset)
        else:
            self.spoiled.add(handle)
            if not self.late:
                refuse(self.refusal)
        return struct.pack("<2I", size, 0)

    def fsync(self, node, body):
        handle = struct.unpack_from("<Q", body)[0]
        if handle in self.spoiled:
            refuse(self.refusal)
        self.ends[handle] = None

    flush = fsync

    def release(self, node, body):
        os.close(handle := struct.unpack_from("<Q", body)[0])
        self.spoiled.discard(handle)

    def statfs(self, node, body):
        return struct.pack("<5Q4I", *[1 << 20] * 5, 4096, 255, 4096, 0).ljust(80, b"\0")

    def setlk(self, node, body):
        refuse(errno.ENOLCK)

    getlk = setlk

    def opendir(self, node, body):
        self.listings[handle := len(self.listings)] = os.listdir(os.fsencode(self.paths[node]))
        return struct.pack("<Q2I", handle, 0, 0)

    def readdir(self, node, body):
        handle, offset = struct.unpack_from("<2Q", body)
        entries = b""
        for number, name in enumerate(self.listings[handle][offset : offset + 12], offset + 1):
            entries += struct.pack("<2Q2I", 1, number, len(name), 0) + name + bytes(-len(name) % 8)
        return entries

    def releasedir(self, node, body):
        pass


def serve(point, filesystem):
    device = os.open("/dev/fuse", os.O_RDWR)
    options = f"fd={device},rootmode=40000,user_id={os.getuid()},group_id={os.getgid()}"
    if ctypes.CDLL(None).mount(b"test", os.fsencode(point), b"fuse", 0, options.encode()):
        return
    print("mounted", flush=True)
    while True:
        request = os.read(device, 1 << 18)
        _, operation, unique, node, *_ = _REQUEST.unpack_from(request)
        error, answer = errno.ENOSYS, b""
        try:
            if operation in _OPERATIONS:
                method = getattr(filesystem, _OPERATIONS[operation])
                error, answer = 0, method(node, request[_REQUEST.size :]) or b""
        except OSError as failure:
            error = failure.errno
        if operation not in _UNANSWERED:
            with contextlib.suppress(FileNotFoundError):  # Its caller has been killed.
                os.write(device, struct.pack("<IiQ", 16 + len(answer), -error, unique) + answer)


@contextlib.contextmanager
def mounted(folder, **habits):
    """Yields `folder / "mount"`, whose files lie in "behind". "behind.reads" logs offsets."""
    import pytest

    (point := folder / "mount").mkdir()
    (root := folder / "behind").mkdir(exist_ok=True)
    command = [sys.executable, "-IS", __file__, point, root, json.dumps(habits)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE) as server:
        if not server.stdout.readline():
            pytest.skip("cannot mount a FUSE filesystem")
        try:
            yield point
        finally:
            server.kill()
            subprocess.run(["umount", "--lazy", point], check=True)


if __name__ == "__main__":
    serve(sys.argv[1], Filesystem(sys.argv[2], **json.loads(sys.argv[3])))
