"""Opening, reading, writing, locking, syncing and renaming files. Every descriptor is binary."""

import errno
import os

from tensorlift._os.refusals import NOT_SUPPORTED as NOT_SUPPORTED
from tensorlift._os.system import disk, names

MOST_BUFFERS = 1024  # Of one read or write.
# A folder that we may not read, or a filesystem that does not sync folders.
_NO_FOLDER_SYNC = (errno.EACCES, *NOT_SUPPORTED)

open_for_reading = names.open_for_reading
create_file = names.create_file
set_mode = names.set_mode
open_files_limit = names.open_files_limit
open_lock_file = names.open_lock_file
lock = names.lock
lock_range = names.lock_range
unlock_range = names.unlock_range
user_id = names.user_id
is_own_folder = names.is_own_folder

rename = names.rename
replace = names.replace
displace = names.displace
remove = names.remove
check_removable = names.check_removable

path_of_descriptor = disk.path_of_descriptor
temporary_file = disk.temporary_file
read_at = disk.read_at
# These two return how many bytes they moved, which may be fewer than all. A read of 0 is the
# end of the file. On Windows, all three move the descriptor's own position.
read_into_many = disk.read_into_many
write_from_many = disk.write_from_many


def read_into(descriptor: int, target: memoryview, offset: int) -> int:
    return read_into_many(descriptor, [target], offset)


def write_at(descriptor: int, content: memoryview, offset: int) -> None:
    while content:
        written = write_from_many(descriptor, [content], offset)
        content, offset = content[written:], offset + written


def write_all(descriptor: int, content: memoryview) -> None:
    while content:
        content = content[os.write(descriptor, content) :]


def sync_file(descriptor: int) -> None:
    """Makes a file's content durable, where the filesystem can."""
    try:
        disk.sync(descriptor)
    except OSError as error:
        if error.errno not in NOT_SUPPORTED:
            raise


def sync_folder(path: str) -> None:
    """Makes the changes of names in a folder durable, where the filesystem can."""
    try:
        descriptor = names.open_folder(path)
        try:
            disk.sync(descriptor)
        finally:
            os.close(descriptor)
    except OSError as error:
        if error.errno not in _NO_FOLDER_SYNC:
            raise
