"""Calls adb: finds the phone, runs commands on it and pushes files."""

from __future__ import annotations

import os
import shutil
import socket
import subprocess
from dataclasses import dataclass
from pathlib import Path

from snaplight.errors import DeviceError

_PATIENCE = 60  # seconds, for a command that should take under one
_ADVICE = {
    "unauthorized": "is not authorised: unlock it and accept its USB debugging prompt",
    "offline": "is offline: plug it in again, or run `adb reconnect offline`",
    "no permissions": "may not be opened by this user: install udev rules for it, and plug it in again",
}


def is_adb(spec: str | None) -> bool:
    return spec is not None and spec.partition(":")[0] == "adb"


def sdk_folders() -> list[Path]:
    """Where the Android SDK may be. The last is Android Studio's default."""
    named = [os.environ.get(name) for name in ("ANDROID_HOME", "ANDROID_SDK_ROOT")]
    return [*map(Path, filter(None, named)), Path.home() / "Android/Sdk"]


def find_adb() -> str | None:
    if named := os.environ.get("ADB"):
        return shutil.which(named)
    in_sdks = os.pathsep.join(str(sdk / "platform-tools") for sdk in sdk_folders())
    return shutil.which("adb") or shutil.which("adb", path=in_sdks)


def server_is_running() -> bool:
    """Asked without adb, which would start a server and leave it behind."""
    host = os.environ.get("ANDROID_ADB_SERVER_ADDRESS", "localhost")
    port = os.environ.get("ANDROID_ADB_SERVER_PORT", "5037")
    if named := os.environ.get("ADB_SERVER_SOCKET"):
        host, _, port = named.removeprefix("tcp:").rpartition(":")
    try:
        socket.create_connection((host or "localhost", int(port)), timeout=1).close()
    except (OSError, ValueError, OverflowError):
        return False
    return True


@dataclass(frozen=True)
class Phone:
    serial: str
    state: str = "device"  # adb's word for ready

    @property
    def id(self) -> str:
        return f"adb:{self.serial}"

    def shell_command(self, script: str) -> list[str]:
        """Without a terminal, bytes pass unchanged, and standard error and the status come back."""
        return [_adb(), "-s", self.serial, "shell", "-T", script]

    def shell(self, script: str, action: str) -> str:
        return _call(self.shell_command(script), f"could not {action} on {self.id}")

    def push(self, file: Path, to: str) -> None:
        _call([_adb(), "-s", self.serial, "push", str(file.absolute()), to], f"could not write to {self.id}")


def list_phones() -> list[Phone]:
    rows = (line.partition("\t") for line in _call([_adb(), "devices"], "adb failed").splitlines())
    return [Phone(serial, state.strip()) for serial, tab, state in rows if tab]


def find_phone(spec: str) -> Phone:
    """The ready phone that `adb[:SERIAL]` names. As for adb itself, ANDROID_SERIAL is the default."""
    serial = spec.partition(":")[2] or os.environ.get("ANDROID_SERIAL")
    phones = list_phones()
    if not phones:
        raise DeviceError(
            "adb finds no phone: plug one in, and turn on USB debugging in its developer options"
        )
    matches = [phone for phone in phones if phone.serial == serial or not serial]
    if len(matches) != 1:
        trouble = "several phones" if matches else f"no phone {serial!r}"
        raise DeviceError(f"adb finds {trouble}: choose from {', '.join(phone.id for phone in phones)}")
    (phone,) = matches
    if phone.state != "device":
        advice = next((text for state, text in _ADVICE.items() if phone.state.startswith(state)), None)
        raise DeviceError(f"{phone.id} {advice or f'is in the state {phone.state!r}: wait, or restart it'}")
    return phone


def last_line(text: str) -> str:
    return (text.strip().splitlines() or ["no message"])[-1].strip()


def _adb() -> str:
    if found := find_adb():
        return found
    raise DeviceError("adb was not found: run `apt install adb`, or set ADB to its path")


def _call(command: list[str], failure: str) -> str:
    advice = "check the cable and `adb devices`"
    try:
        done = subprocess.run(
            command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE
        )
    except subprocess.TimeoutExpired:
        raise DeviceError(f"{failure} (no answer in {_PATIENCE} s): {advice}") from None
    if done.returncode:
        raise DeviceError(f"{failure} ({last_line(done.stderr or done.stdout)}): {advice}")
    return done.stdout
