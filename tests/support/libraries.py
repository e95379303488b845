"""What the scenarios in tests/integrations share. Each runs in a process of its own."""

import contextlib
import logging
import multiprocessing
from pathlib import Path
from unittest import mock

import torch

import tensorlift
from support.fake_gpu import ALIAS, ALIASES
from support.files import assert_same
from tensorlift._pump import NativeJob
from tensorlift._pump.compiled import NATIVE_PROBLEM
from tensorlift._pump.framework import FrameworkJob

GPU_JOB = FrameworkJob if NATIVE_PROBLEM else NativeJob
GPU = "cuda:0" if torch.cuda.is_available() else ALIAS


@contextlib.contextmanager
def gpu_for_device_maps():
    """accelerate and safetensors take no alias, so for them the fake GPU is named "cpu"."""
    ALIASES.add("cpu")
    yield "cpu" if GPU == ALIAS else GPU
    ALIASES.remove("cpu")


@contextlib.contextmanager
def one_rank_of_two():
    """Makes this process rank 1 of a group whose collectives do nothing."""
    from torch.testing._internal.distributed.fake_pg import FakeStore

    torch.distributed.init_process_group("fake", rank=1, world_size=2, store=FakeStore())
    # With nothing received, torch would unpickle an empty buffer.
    with mock.patch("torch.distributed.broadcast_object_list"):
        yield
    torch.distributed.destroy_process_group()


class Meter:
    """Counts the bytes that the pump is given for a GPU, in either direction."""

    def __enter__(self):
        self.sizes, self._submit = [], GPU_JOB.submit

        def submit(job, table):
            self._submit(job, table)
            self.sizes += [row.nbytes for row in table.rows if table.gpu is not None]

        GPU_JOB.submit = submit
        return self

    def __exit__(self, *exception):
        GPU_JOB.submit = self._submit

    @property
    def bytes(self):
        return sum(self.sizes)


def weight_bytes(model, on=lambda name: True):
    return sum(p.nbytes for name, p in model.named_parameters() if on(name) and not p.is_meta)


@contextlib.contextmanager
def logged(name):
    """Yields a list of what a logger says."""
    lines, log = [], logging.getLogger(name)
    log.setLevel(logging.INFO)
    log.addFilter(listen := lambda record: lines.append(record.getMessage()) or True)
    yield lines
    log.removeFilter(listen)


def run_ranks(prepare, run_rank):
    """As one rank and as two, and prints how each ended. Forks, since importing takes longest."""
    fork = multiprocessing.get_context("fork").Process
    # In a fork of its own, since one of a process that has started OpenMP's threads would hang.
    (preparing := fork(target=prepare)).start()
    preparing.join()
    ranks = [fork(target=run_rank, args=it, daemon=True) for it in ((1, 0), (2, 0), (2, 1))]
    for rank in ranks:
        rank.start()
    for rank in ranks:
        rank.join(200)
    print([rank.exitcode for rank in ranks])


def is_mapped(tensor):
    """Whether its memory is that of a checkpoint's file."""
    lines = Path("/proc/self/maps").read_text().splitlines()
    spans = (line.split()[0].split("-") for line in lines if line.endswith(".safetensors"))
    return any(int(start, 16) <= tensor.data_ptr() < int(end, 16) for start, end in spans)


def both_ways(load, run):
    """Checks that `enable` changes neither weights nor outputs. Returns the model and its meter."""
    results = []
    for context in (contextlib.nullcontext, tensorlift.enable):
        with context(), Meter() as meter:
            model = load()
        assert context is tensorlift.enable or meter.bytes == 0
        state = {name: t for name, t in model.state_dict().items() if not t.is_meta}
        places = {name: tensor.device.type for name, tensor in model.state_dict().items()}
        # CPU kernels round differently on a misaligned mapping, which the fake GPU does not have.
        for parameter in model.parameters():
            parameter.data = parameter.data.clone()
        with torch.no_grad():
            results.append((state | {"output": run(model.eval())}, places))
    assert_same(results[1][0], results[0][0])
    assert results[1][1] == results[0][1]
    return model, meter
