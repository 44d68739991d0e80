"""A real adb server and daemon, on which this machine stands in for a phone.

The daemon is a shell with no password, on every TCP interface and on vsock. So it starts only in a network
namespace of its own, under a seccomp filter that refuses vsock, and after both are seen to work. This script
is the first process of a PID namespace too: when its input closes, the kernel kills everything inside.
"""

import errno
import os
import shlex
import socket
import subprocess
import sys
import time
from contextlib import contextmanager
from importlib import metadata
from pathlib import Path

SERIAL = "127.0.0.1:5555"
UNPACKED = Path(__file__).parents[2] / ".venv/adb"
TOOLS = UNPACKED / "usr/lib/android-sdk/platform-tools"
REFUSAL = errno.EKEYREJECTED  # no kernel answers socket() so, which shows that the filter did
UNSHARE = ["unshare", "--map-root-user", "--net", "--pid", "--mount-proc", "--kill-child"]


@contextmanager
def sandbox(folder, drivers):
    """Gives an `adb` script that enters the namespace. The phone has only the OpenCL `drivers`."""
    assert (TOOLS / "adbd").exists(), "adbd is missing: run `make .venv/adb`"
    # pyopencl's loader, since the system need not have one.
    loader = next(file for file in metadata.files("pyopencl") if file.name.startswith("libOpenCL"))
    (folder / "libOpenCL.so.1").symlink_to(loader.locate())
    for number, driver in enumerate(drivers):
        (folder / f"{number}.icd").write_text(f"{driver}\n")
    libraries = [folder, *UNPACKED.glob("usr/lib/*-linux-*"), *UNPACKED.glob("usr/lib/*-linux-*/android")]
    variables = {
        "PATH": "/usr/bin:/bin:/usr/sbin:/sbin",
        "LD_LIBRARY_PATH": os.pathsep.join(map(str, libraries)),
        "OCL_ICD_VENDORS": str(folder),
        "XDG_CACHE_HOME": str(folder / "it's a $(phone)"),
        **dict.fromkeys(("HOME", "TMPDIR"), str(folder)),
        **dict.fromkeys(("ADB_MDNS", "ADB_USB", "ADB_EMU"), "0"),
    }
    command = [*UNSHARE, sys.executable, __file__, network_namespace()]
    with subprocess.Popen(command, env=variables, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as inside:
        assert inside.stdout.readline() == b"ready\n", "the sandbox for adbd could not be set up"
        enter = ["nsenter", f"--target={inside.pid}", "--user", "--net", "--preserve-credentials"]
        settings = [f"{name}={value}" for name, value in variables.items()]
        adb = folder / "adb"
        adb.write_text(
            f'#!/bin/sh\nexec {shlex.join([*enter, "env", "-i", *settings, str(TOOLS / "adb")])} "$@"\n'
        )
        adb.chmod(0o700)
        yield adb


def network_namespace():
    return str(Path("/proc/self/ns/net").readlink())


def check_network(outside):
    if network_namespace() == outside:
        raise SystemExit("adbd was not started: the network is not private")
    if subprocess.check_output(["ip", "-brief", "link", "show", "up"], text=True).count("\n") != 0:
        raise SystemExit("adbd was not started: an interface is up")


def check_vsock():
    try:
        socket.socket(socket.AF_VSOCK).close()
    except OSError as error:
        if error.errno == REFUSAL:
            return
    raise SystemExit("adbd was not started: no filter refuses vsock")


def refuse_vsock():
    import pyseccomp as seccomp

    rules = seccomp.SyscallFilter(seccomp.ALLOW)
    family = seccomp.Arg(0, seccomp.MASKED_EQ, 0xFFFFFFFF, socket.AF_VSOCK)
    rules.add_rule(seccomp.ERRNO(REFUSAL), "socket", family)
    rules.load()


def serve(outside):
    check_network(outside)
    refuse_vsock()
    check_vsock()
    subprocess.run(["ip", "link", "set", "lo", "up"], check=True)
    quiet = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.DEVNULL)
    daemon = subprocess.Popen([TOOLS / "adbd"], **quiet)
    while b":5555" not in subprocess.check_output(["ss", "--listening", "--tcp", "--numeric"]):
        if daemon.poll() is not None:
            raise SystemExit(f"adbd ended with status {daemon.returncode}")
        time.sleep(0.05)
    for command in (["connect", SERIAL], ["wait-for-device"]):
        subprocess.run([TOOLS / "adb", *command], check=True, timeout=60, **quiet)
    print("ready", flush=True)
    sys.stdin.read()


if __name__ == "__main__":
    serve(sys.argv[1])
