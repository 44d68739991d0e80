"""Finding a phone, building its runner and choosing its target. The adb here is a script, with no server."""

import json
import socket
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import MagicMock

import pyopencl as cl
import pytest

from snaplight import device_target
from snaplight.cli import main
from snaplight.errors import DeviceError
from snaplight.runtime.adb import building, session
from snaplight.runtime.adb.building import System, built_runner
from snaplight.runtime.adb.client import Phone, find_phone
from snaplight.runtime.adb.installing import install
from snaplight.runtime.devices import describe_all, find_device
from snaplight.runtime.runners import device_of
from snaplight.targets import Limits

ANDROID = System(True, "arm64-v8a")

# An Android phone whose /data is a folder beside the script.
FAKE_ADB = """
cd "$(dirname "$0")"
printf '%s\\n' "$@" >>calls
case $1/$3 in
devices/) printf 'List of devices attached\\n'; cat phones ;;
-s/push) cp "$4" "$5" ;;
-s/shell) PATH=$PWD:$PATH exec sh -c "$(printf %s "$5" | sed "s|=/data/|=$PWD/data/|")" ;;
esac
"""
FAKE_CLANG = 'printf "#!/bin/sh\\n# $0 $1\\n$RUNNER\\n" >"$7"'


def script(path, text):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o700)
    return path


def ndk(folder, clang=FAKE_CLANG):
    script(folder / "toolchains/llvm/prebuilt/linux-x86_64/bin/clang", clang)
    return str(folder)


@pytest.fixture(autouse=True)
def server(tmp_path, monkeypatch):
    """The socket at which an adb server is looked for. It does not listen yet."""
    for name in (*building._NDK_VARIABLES, "ANDROID_HOME", "ANDROID_SDK_ROOT", "ANDROID_SERIAL", "CC"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("ADB", str(script(tmp_path / "adb", FAKE_ADB)))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "host"))
    monkeypatch.setattr(building, "sdk_folders", lambda: [tmp_path / "sdk"])
    script(tmp_path / "getprop", "echo arm64-v8a")
    (tmp_path / "phones").write_text("A\tdevice\n")
    with socket.socket() as held:
        held.bind(("127.0.0.1", 0))
        monkeypatch.setenv("ADB_SERVER_SOCKET", f"tcp:127.0.0.1:{held.getsockname()[1]}")
        yield held


@pytest.mark.parametrize(
    "phones, spec, message",
    [
        ("", "adb", "no phone: plug one in"),
        ("A\tdevice\nB\tdevice\n", "adb", "several phones: choose from adb:A, adb:B"),
        ("A\tdevice\n", "adb:B", "no phone 'B': choose from adb:A"),
        ("A\tunauthorized\n", "adb", "not authorised: unlock it"),
        ("A\toffline\n", "adb:A", "offline: plug it in again"),
        ("A\tno permissions (missing udev rules?); see [a page]\n", "adb", "install udev rules"),
        ("A\trecovery\n", "adb", "state 'recovery': wait"),
        ("A\tdevice\n", "adb", "no Android NDK .* set ANDROID_NDK_HOME"),
    ],
)
def test_each_obstacle_gets_one_line_of_advice(tmp_path, phones, spec, message):
    (tmp_path / "phones").write_text(phones)
    with pytest.raises(DeviceError, match=rf"\A.*{message}.*\Z"):
        device_of(spec)


def test_a_missing_or_failing_adb(tmp_path):
    script(tmp_path / "adb", "echo 'starting' >&2; echo 'cannot connect to daemon' >&2; exit 1")
    with pytest.raises(DeviceError, match=r"\Aadb failed \(cannot connect to daemon\): check"):
        device_of("adb")
    (tmp_path / "adb").unlink()
    with pytest.raises(DeviceError, match="apt install adb"):
        device_of("adb")


def test_a_serial_stays_text(tmp_path, monkeypatch):
    serial = "a b'; touch $(hit) hit"
    (tmp_path / "phones").write_text(f"A\tdevice\n{serial}\tdevice\n")
    monkeypatch.setenv("ANDROID_SERIAL", serial)
    assert find_phone("adb") == find_phone(f"adb:{serial}") != find_phone("adb:A")
    assert find_phone("adb").shell("echo fine", "speak") == "fine\n"
    assert serial in (tmp_path / "calls").read_text().splitlines()
    assert not (tmp_path / "hit").exists()


def test_an_android_runner_is_built_and_pushed_once(tmp_path, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_ROOT", ndk(tmp_path / "my ndk"))
    command = install(Phone("A")).command
    monkeypatch.delenv("ANDROID_NDK_ROOT")
    assert install(Phone("A")).command == command
    assert "/vendor/lib64/libOpenCL.so" in command
    runner = tmp_path / "data/local/tmp/snaplight" / ANDROID.runner_name
    assert "--target=aarch64-linux-android24" in runner.read_text()
    assert (tmp_path / "calls").read_text().splitlines().count("push") == 1
    assert built_runner(ANDROID).read_text() == runner.read_text()


def test_other_users_of_a_phone_cannot_read_the_weights(tmp_path, monkeypatch):
    monkeypatch.setenv("ANDROID_NDK_ROOT", ndk(tmp_path / "ndk"))
    (folder := tmp_path / "data/local/tmp/snaplight").mkdir(parents=True)
    folder.chmod(0o777)
    install(Phone("A"))
    assert folder.stat().st_mode & 0o777 == 0o700


def test_the_sdks_newest_ndk_is_found(tmp_path):
    for version in ("9.0.1", "27.1.5", "26.3.2"):
        ndk(tmp_path / "sdk/ndk" / version)
    assert "27.1.5" in built_runner(ANDROID).read_text()


def test_a_failed_compile_leaves_nothing_behind(tmp_path):
    ndk(tmp_path / "sdk/ndk/1", 'touch "$7"; echo "fatal error: no stdio.h" >&2; exit 1')
    with pytest.raises(DeviceError, match=r"\(fatal error: no stdio.h\): set ANDROID_NDK_HOME"):
        built_runner(ANDROID)
    assert not list(building.cache_folder().iterdir())


@pytest.mark.parametrize(
    "runner, message",
    [
        ("exec sleep 60", r"dropped \(no answer in .*\): reconnect"),
        ("exit 126", "cannot start the runner"),
        ("exit 4", "out of memory"),
        ("head -c 32 >/dev/null; head -c 16 /dev/zero; cat >/dev/null", "finds no device"),
    ],
)
def test_a_runner_that_does_not_come_up(tmp_path, monkeypatch, runner, message):
    ndk(tmp_path / "sdk/ndk/1")
    monkeypatch.setenv("RUNNER", runner)
    if "sleep" in runner:
        monkeypatch.setattr(session, "_GRACE", 0.1 - session.DEFAULT_TIMEOUT)
    with pytest.raises(DeviceError, match=message):
        device_of("adb")


def test_the_runner_cross_compiles_for_aarch64_without_warnings(monkeypatch):
    monkeypatch.setattr(building.platform, "machine", lambda: "another")
    monkeypatch.setenv("ZIG_GLOBAL_CACHE_DIR", str(Path.home() / ".cache/zig"))  # warm after the first run
    header = built_runner(System(False, "aarch64")).read_bytes()[:20]
    assert header[:5] == b"\x7fELF\x02" and header[18] == 183  # EM_AARCH64
    strict = ["-std=c11", "-Wall", "-Wextra", "-Wconversion", "-Werror", "-fsyntax-only"]
    subprocess.run(["cc", *strict, building.SOURCE], check=True)


def test_devices_starts_no_server_unasked(tmp_path, server, capfd):
    def notes(*options):
        assert main(["devices", "--json", *options]) == 0
        return " ".join(json.loads(capfd.readouterr().out)["notes"])

    (tmp_path / "phones").write_text("A\tunauthorized\n")
    assert "add --adb" in notes()
    assert not (tmp_path / "calls").exists()
    assert "adb:A is not authorised" in notes("--adb")
    server.listen()
    assert "adb:A is not authorised" in notes()
    (tmp_path / "adb").unlink()
    assert notes() == ""
    assert "apt install adb" in notes("--adb")


@pytest.mark.parametrize(
    "name, chip",
    [
        ("QUALCOMM Adreno(TM) 650", "650"),
        ("QUALCOMM Adreno(TM) 695", "660"),
        ("QUALCOMM Adreno(TM) 540", "630"),
        ("QUALCOMM Adreno(TM) 840", "830"),
        ("Mali-G710 r0p0", "740"),
    ],
)
def test_the_target_is_the_phones_chip_within_its_limits(monkeypatch, name, chip):
    local = find_device()
    limits = replace(local.limits, image_extents=(8192, 4096, 4096), work_group_size=128, local_bytes=16384)
    monkeypatch.setattr(device_target, "device_of", lambda _: replace(local, name=name, limits=limits))
    target = device_target.target_for(None, "adb")
    assert target.attrs["model"] == chip
    assert replace(Limits.of(target), arguments=0) == Limits(4096, 2048, 128, 16384, 0)
    assert device_target.target_for("adreno-730", "adb").attrs["model"] == "730"
    assert device_target.target_for(None, "intel").attrs["model"] == "740"


def test_a_chips_number_may_be_only_in_the_drivers_version():
    handle = MagicMock(type=cl.device_type.GPU, version="OpenCL 2.0 Adreno(TM) 640")
    handle.name, handle.platform.name = "QUALCOMM Adreno(TM)", "QUALCOMM Snapdragon(TM)"
    (device,) = describe_all([handle])
    assert (device.adreno, device.identity) == ("640", "qualcomm:QUALCOMM Adreno(TM) 640")


def test_the_adb_runner_imports_no_compiler():
    code = (
        "import sys, snaplight.runtime.adb.runner; assert not {'tvm', 'tvm_ffi', 'onnx'} & set(sys.modules)"
    )
    subprocess.run([sys.executable, "-c", code], check=True)
