"""Puts the runner on a phone, unless it is there."""

from __future__ import annotations

import secrets
import shlex
from dataclasses import dataclass

from snaplight.errors import DeviceError
from snaplight.runtime.adb.building import System, built_runner
from snaplight.runtime.adb.client import Phone, last_line

# The loader's own search comes first. A path of the wrong word size only fails to load.
LIBRARIES = (
    "libOpenCL.so.1",
    "libOpenCL.so",
    *(
        f"{partition}/{lib}/libOpenCL.so"
        for lib in ("lib64", "lib")
        for partition in ("/vendor", "/system/vendor", "/odm", "/system")
    ),
)
KEPT_DAYS = 7  # since a cached binary or weight was last used

# The folder holds the user's weights. adb's shell makes files that all can read, a phone's apps included.
_SURVEY = f"""
abi=$(getprop ro.product.cpu.abi 2>/dev/null)
folder=${{XDG_CACHE_HOME:-$HOME/.cache}}/snaplight/device
[ -z "$abi" ] || folder=/data/local/tmp/snaplight
mkdir -p "$folder/cache" && cd "$folder" || exit
chmod 700 .
find cache -type f -mtime +{KEPT_DAYS} -delete
printf '%s\\n' "$abi" "$(uname -m)" "$(getprop ro.build.fingerprint 2>/dev/null)" "$folder" runner-*
"""


@dataclass(frozen=True)
class Installation:
    command: str  # starts the runner
    firmware: str  # an update may change the driver's compiler and not its version


def install(phone: Phone) -> Installation:
    survey = phone.shell(_SURVEY, "make a folder")
    if len(lines := survey.splitlines()) < 5:
        raise DeviceError(f"{phone.id} has a strange shell ({last_line(survey)}): use Android 7 or later")
    abi, machine, firmware, folder, *present = lines
    system = System(bool(abi), abi or machine)
    runner = f"{folder}/{system.runner_name}"
    if system.runner_name not in present:
        draft = f"{folder}/cache/draft-{secrets.token_hex(8)}"  # a broken push must not look like a runner
        phone.push(built_runner(system), draft)
        steps = ["chmod", "755", draft], ["mv", "-f", draft, runner]
        phone.shell(" && ".join(map(shlex.join, steps)), "install the runner")
    return Installation(shlex.join(["exec", runner, f"{folder}/cache", *LIBRARIES]), firmware)
