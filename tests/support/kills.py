"""Ways for a process to die at a random moment, without any cleaning up."""

import os
import signal
import sys
import threading

FILE_EVENTS = ("open", "os.mkdir", "os.rename", "os.remove", "os.rmdir")


def die():
    os.kill(os.getpid(), signal.SIGKILL)


def die_after(seconds):
    threading.Timer(seconds, die).start()


def die_at_file_operation(count, under="/run"):
    """At a path that contains `under`, on any thread."""
    left = iter(range(count))

    def watch(event, arguments):
        if event in FILE_EVENTS and under in str(arguments[0]) and next(left, None) is None:
            die()

    sys.addaudithook(watch)
