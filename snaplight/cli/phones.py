"""The phones that `snaplight devices` lists."""

from __future__ import annotations

from snaplight.errors import DeviceError
from snaplight.runtime.adb import client
from snaplight.runtime.devices import Device
from snaplight.runtime.runners import device_of


def survey_phones(asked: bool) -> tuple[list[Device], list[str]]:
    """Those that are ready, and a line for each that is not. Unless `asked`, no adb server is started."""
    if not asked and not client.find_adb():
        return [], []
    if not asked and not client.server_is_running():
        return [], ["No adb server is running. To start one and list phones too, add --adb."]
    devices, notes = [], []
    try:
        specs = [phone.id for phone in client.list_phones()]
    except DeviceError as error:
        return [], [str(error)]
    for spec in specs or (["adb"] if asked else []):  # the failure to find one says what to do
        try:
            devices.append(device_of(spec))
        except DeviceError as error:
            notes.append(str(error))
    return devices, notes
