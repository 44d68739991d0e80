"""`snaplight devices`."""

from __future__ import annotations

from argparse import Namespace
from dataclasses import asdict
from typing import Any

from snaplight.cli.phones import survey_phones
from snaplight.cli.printing import complain, printable, show, show_json
from snaplight.graph.reports import table
from snaplight.runtime.devices import Device, find_device, list_devices


def main(args: Namespace) -> int:
    local = list_devices()
    phones, notes = survey_phones(args.adb)
    devices = local + phones
    if args.json:
        show_json({"devices": [device_record(device) for device in devices], "notes": notes})
        return 0
    if not devices:
        for note in notes:
            complain(note)
        find_device()  # says what to install
    choice = f"The default is {local[0].id}. Choose another" if local else "Choose one"
    columns: dict[str, list[str]] = {
        "id": [device.id for device in devices],
        "kind": [device.kind for device in devices],
        "fp16": ["yes" if device.fp16 else "no" for device in devices],
        "largest image": [
            "x".join(map(str, device.limits.image_extents)) if device.images else "none" for device in devices
        ],
        "MiB": [str(device.limits.memory_bytes >> 20) for device in devices],
        "name": [device.name for device in devices],
    }
    show(table(columns, numbers={"MiB"}), "\n".join([f"{choice} with --device.", *map(printable, notes)]))
    return 0


def device_record(device: Device) -> dict[str, Any]:
    fields = ("id", "name", "driver", "kind", "images", "fp16", "fp64")
    return {**{field: getattr(device, field) for field in fields}, "limits": asdict(device.limits)}
