"""Small models, and a measurer whose costs and faults the tests choose."""

import os
import signal
import threading
import zlib
from dataclasses import dataclass, field

import numpy as np
import pytest
from tvm import relax

import snaplight as sl
from snaplight.graph.compiling import compile_source
from snaplight.graph.options import Options
from snaplight.graph.sources import source_of
from snaplight.records import read_records
from snaplight.tuning.kernels import kernels_of
from snaplight.tuning.measurers import Identity
from tests.support import random, relax_module

ADRENO = Identity("qualcomm:Adreno 740", "adreno-740", exact=True)
X, W = random((1, 8, 10, 10)), random((8, 8, 1, 1))


def convs(count=1):
    """Equal 1x1 convs in a row."""

    def build(x):
        for _ in range(count):
            x = relax.op.nn.relu(relax.op.nn.conv2d(x, relax.const(W)))
        return x

    return relax_module(build, x=X.shape)


def kernels(model):
    target = sl.target()
    source = source_of(model)
    shapes = {name: shape for name, (shape, _) in source.inputs.items()}
    return kernels_of(
        compile_source(source, shapes, target, Options(), None).calls, sl.adreno_rules(), target
    )


def fingerprint(plan):
    return zlib.crc32(repr((plan.kernels, plan.launches)).encode())


def plans_in(path):
    return [record.plan for record in read_records(path)]


@dataclass
class Fake:
    """A plan costs between 1 and 2 times its tensors' bytes, unless its fingerprint has a script."""

    identity: Identity = ADRENO
    script: dict = field(default_factory=dict)

    def identify(self):
        return self.identity

    def load(self, plan):
        mark = fingerprint(plan)
        size = sum(memory.nbytes for memory in plan.memories)
        return _Loaded(self.script.get(mark, size * (1 + mark / 2**32)))


@dataclass
class _Loaded:
    act: float | str

    def run(self, inputs):
        if self.act == "hang":
            threading.Event().wait()
        if self.act == "crash":
            os.kill(os.getpid(), signal.SIGKILL)
        if self.act == "unplugged":
            raise sl.DeviceError("the phone is gone")
        return [np.ones(4, "float32")]

    def profile(self, inputs, repeat):
        return [self.act]


def last_words(process, pipe, latest):
    """Kills the process, and returns the last that it sent, or else `latest`."""
    os.kill(process.pid, signal.SIGKILL)
    process.join()
    with pytest.raises(EOFError):
        while True:
            latest = pipe.recv()
    return latest
