"""The process that downloads for `tensorlift run --warm`, for as long as the program lives.

A thread of the program would wait for the GIL, which importing holds. Its requests would also keep
the program's forked workers from making any.
"""

import json
import os
import signal
import sys
import threading

import tensorlift


def _end_with_the_program() -> None:
    os.read(0, 1)  # It holds the other end.
    os._exit(0)


signal.signal(signal.SIGINT, signal.SIG_IGN)  # The program decides what Ctrl-C means.
urls = json.loads(sys.stdin.readline())
threading.Thread(target=_end_with_the_program, daemon=True).start()
for warming in list(map(tensorlift.warm, urls)):
    if error := warming.exception():
        print(f"tensorlift: --warm did nothing: {error}", file=sys.stderr, flush=True)
os._exit(0)
