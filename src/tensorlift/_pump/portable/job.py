"""`PortableJob`: the `Job` for host memory without the native module, or without threads."""

from collections.abc import Iterable
from typing import Any, cast

from tensorlift._pump.compiled import Failure
from tensorlift._pump.failures import error_in_table, misuse
from tensorlift._pump.portable.chunks import Chunk, cut, move_on_host
from tensorlift._pump.portable.content import BehindNativeHandle
from tensorlift._pump.portable.file import Handle
from tensorlift._pump.portable.threads import ThreadedJob
from tensorlift._pump.settings import Settings
from tensorlift._pump.table import CopyTable


class PortableJob(ThreadedJob[Chunk]):
    def __init__(self, settings: Settings, checksums: bool = False) -> None:
        super().__init__(settings, checksums, settings.threads)

    def _cut(self, table: CopyTable) -> Iterable[Chunk]:
        if table.gpu is not None:
            raise misuse("this job reaches no GPU")
        handle = cast(Any, table.file).handle
        content = handle.content if isinstance(handle, Handle) else BehindNativeHandle(handle)
        return cut(table, content, self._settings.chunk_bytes)

    def _run(self) -> None:
        while taken := self._take():
            try:
                self._finish(taken, move_on_host(taken.chunk, self._summing))
            except Failure as failure:
                raise error_in_table(failure, taken.table) from None
            if not self._threads:
                return  # The caller reports its progress, and sees whether it needs more.
