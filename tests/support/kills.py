"""Ways for a process to die at some moment, without any cleaning up."""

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


def die_in_a_save():
    """Just before something written gets its real name.

    A count of file operations cannot promise that, since an earlier save may still be running.
    """

    def watch(event, arguments):
        if event == "os.rename":
            source, target = (".tensorlift-" in str(it) for it in arguments[:2])
            if source and not target:
                die()

    sys.addaudithook(watch)
