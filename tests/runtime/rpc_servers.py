"""Starts TVM's real RPC tracker and servers on the loopback address, and prints their ports.

The wheel has no OpenCL runtime. So all servers but one call host memory an OpenCL device, and their OpenCL
modules run on the host: the kernels below as Python, and any other through pyopencl.
"""

import ctypes
import json
import os
import signal
import struct
import sys
import time

import numpy as np
import tvm
from tvm.rpc.server import PopenRPCServerState
from tvm.rpc.tracker import PopenTrackerServerState

from snaplight.runtime.checks import parameters_of
from snaplight.runtime.opencl import OpenCLRunner
from snaplight.runtime.plan import Buffer, Kernel, Launch, LaunchPlan, Port, Scalar

LOOPBACK = {"host": "127.0.0.1", "port": 20000, "port_end": 30000, "silent": True, "reuse_addr": False}


def memory(pointer, dtype="uint8"):
    size = ctypes.CDLL(None).malloc_usable_size(pointer) // 8 * 8
    return np.frombuffer((ctypes.c_char * size).from_address(pointer.value), dtype)


def add(x, y, amount, groups, _y, _z, threads, *_):
    memory(y, "float32")[: groups * threads] = memory(x, "float32")[: groups * threads] + amount


def place(x, y, offset, groups, _y, _z, threads, *_):
    memory(y, "float32")[offset : offset + groups * threads] = memory(x, "float32")[: groups * threads]


def name_server(_x, y, *_):
    memory(y, "float32")[:4] = os.getppid()


def broken(*_):
    raise RuntimeError(
        "OpenCL build error for device=0x1\nError: CL_BUILD_PROGRAM_FAILURE\n1:9: error: no such type"
    )


HOST_KERNELS = {
    "add": add,
    "place": place,
    "name_server": name_server,
    "broken": broken,
    "hang": lambda *_: time.sleep(600),
    "drop": lambda *_: os._exit(0),
}


def through_pyopencl(kernel, *arguments):
    *values, x, y, z = arguments[:-3]
    arrays, passed, local = [], [], arguments[-3:]
    for parameter, value in zip(parameters_of(kernel).split(","), values, strict=True):
        if isinstance(value, int):
            passed.append(Scalar(value, "int64" if "long" in parameter.split() else "int32"))
        else:
            passed.append(len(arrays))
            arrays.append(memory(value))
    ports = tuple(Port(str(n), array.shape, "uint8", n) for n, array in enumerate(arrays))
    launch = Launch(0, tuple(passed), tuple(map(int, np.multiply((x, y, z), local))), local)
    plan = LaunchPlan((kernel,), tuple(Buffer(one.nbytes) for one in arrays), {}, ports, ports, (launch,))
    for array, result in zip(arrays, OpenCLRunner(plan).run(arrays), strict=True):
        array[:] = result


def pretend_to_have_opencl():
    def register(name, function):
        tvm.register_global_func(name, function, override=True)

    def load(data):
        name = data[26 : 26 + struct.unpack_from("<Q", data, 18)[0]].decode()
        kernel = Kernel(name, data[data.index(b"// Function: ") :].decode())
        register(name, HOST_KERNELS.get(name, lambda *arguments: through_pyopencl(kernel, *arguments)))
        return tvm.get_global_func("rpc.LocalSession")()

    timer = tvm.get_global_func("runtime.RPCTimeEvaluator")
    register("device_api.opencl", tvm.get_global_func("device_api.cpu"))
    register("ffi.Module.load_from_bytes.opencl", load)
    register("tvm.rpc.server.ModuleGetFunction", lambda _module, name, _imports: tvm.get_global_func(name))
    register("runtime.RPCTimeEvaluator", lambda _module, *options: timer(None, *options))


def forked(start):
    """Each is a process of its own, but TVM is imported only once."""
    reader, writer = os.pipe()
    if os.fork():
        os.close(writer)
        return int(os.read(reader, 16))
    os.write(writer, str(start().port).encode())
    while True:
        signal.pause()


def server(**options):
    return forked(lambda: PopenRPCServerState(**LOOPBACK, **options))


if __name__ == "__main__":
    os.setsid()
    try:
        ports = {"tracker": forked(lambda: PopenTrackerServerState(**LOOPBACK)), "bare": server()}
        pretend_to_have_opencl()
        ports |= {"lone": server(), "keyed": server(key="desk")}
        for name in ("first", "second"):
            ports[name] = server(key="phone", tracker_addr=("127.0.0.1", ports["tracker"]))
        print(json.dumps(ports), flush=True)
        sys.stdin.read()  # until the tests end, however they do
    finally:
        os.killpg(0, signal.SIGKILL)
