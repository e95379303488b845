"""The download folder, which keeps what a remote load fetches, so that the next is a local one.

keeper.py    Stands between a `RemoteSource` and its server.
folder.py    Where the files are, and which go when there is no room.
download.py  One file: fetching each byte once, and knowing when it is whole and sound.
journal.py   Which of its bytes are there.
warmed.py    Which folder a load shares with `warm`.
"""

from tensorlift._storage.downloads.keeper import keeping

__all__ = ["keeping"]
