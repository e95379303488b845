"""Choosing the job for local files and memory."""

from functools import partial

from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._pump.job import Job
from tensorlift._pump.native import NativeJob
from tensorlift._pump.settings import Settings


def open_pump_job(settings: Settings, checksums: bool = False) -> Job:
    if settings.by_framework:
        from tensorlift._pump.framework import FrameworkJob

        on_host = settings._replace(by_framework=False)
        return FrameworkJob(settings, checksums, partial(open_pump_job, on_host, checksums))
    if NATIVE_PROBLEM or not settings.threads:
        from tensorlift._pump.portable.job import PortableJob

        return PortableJob(settings, checksums)
    return NativeJob(settings, checksums)
