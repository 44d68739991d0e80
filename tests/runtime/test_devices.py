import os
import subprocess
import sys
from unittest.mock import MagicMock

import pyopencl as cl
import pytest

from snaplight.errors import DeviceError
from snaplight.runtime import devices
from snaplight.runtime.devices import find_device, list_devices

OCLGRIND = "Oclgrind", "Oclgrind Simulator", cl.device_type.ALL
POCL = "Portable Computing Language", "cpu-Intel(R) Xeon(R)", cl.device_type.CPU
INTEL = "Intel(R) OpenCL", "Intel(R) Xeon(R)", cl.device_type.CPU
ADRENO = "QUALCOMM Snapdragon(TM)", "QUALCOMM Adreno(TM) 740", cl.device_type.GPU

PRINT_IDS = "from snaplight.runtime.devices import list_devices; print(*(d.id for d in list_devices()))"


@pytest.fixture
def machine(monkeypatch):
    """Replaces the drivers with ones that offer the given devices."""

    def platform(platform_name, device_name, device_type):
        device = MagicMock(type=device_type)
        device.name, device.platform.name = device_name, platform_name
        return MagicMock(get_devices=lambda: [device])

    return lambda *found: monkeypatch.setattr(
        devices, "load_platforms", lambda: [platform(*x) for x in found]
    )


def fresh_python(script, *wrapper, **variables):
    """The words that a script prints in a new process, since the loader starts only once in each."""
    inherited = {name: value for name, value in os.environ.items() if not name.startswith("OCL_ICD")}
    command = [*wrapper, sys.executable, "-c", script]
    return subprocess.check_output(command, env=inherited | variables, text=True).split()


def test_devices_are_listed_by_preference_with_unique_ids(machine):
    machine(OCLGRIND, POCL, INTEL, ADRENO, ADRENO)
    ids = [device.id for device in list_devices()]
    assert ids == ["qualcomm-gpu", "qualcomm-gpu-2", "intel-cpu", "pocl-cpu", "oclgrind"]
    assert [find_device(name).id for name in ids] == ids
    assert find_device(None).id == "qualcomm-gpu"


@pytest.mark.parametrize(
    "spec, found", [("intel", "intel-cpu"), ("PoCL", "pocl-cpu"), ("adreno", "qualcomm-gpu")]
)
def test_a_piece_of_an_id_or_name_is_enough(machine, spec, found):
    machine(OCLGRIND, POCL, INTEL, ADRENO)
    assert find_device(spec).id == found


@pytest.mark.parametrize(
    "spec, message", [("xeon", "several .*: intel-cpu, pocl-cpu"), ("mali", "no .* are intel-cpu, pocl-cpu")]
)
def test_an_unclear_choice_lists_the_candidates(machine, spec, message):
    machine(POCL, INTEL)
    with pytest.raises(DeviceError, match=message):
        find_device(spec)


def test_no_device_says_what_to_install(machine):
    machine()
    with pytest.raises(DeviceError, match=r"snaplight\[cpu\]"):
        find_device(None)


def test_no_variable_is_needed_and_the_systems_drivers_stay_visible():
    found = fresh_python(PRINT_IDS)
    assert found[0] != "oclgrind"
    assert {"oclgrind", *fresh_python(PRINT_IDS, OCL_ICD_VENDORS="/etc/OpenCL/vendors")} <= set(found)


def test_a_users_own_choice_of_drivers_is_respected(tmp_path):
    assert fresh_python(PRINT_IDS, OCL_ICD_VENDORS=str(tmp_path)) == []


def test_oclgrind_is_the_default_under_its_wrapper():
    assert fresh_python(PRINT_IDS, "oclgrind") == ["oclgrind"]


@pytest.mark.parametrize("variables", [{}, {"OCL_ICD_FILENAMES": "theirs.so"}])
def test_children_inherit_the_loaders_variables_unchanged(variables):
    printed = fresh_python(PRINT_IDS + "; import os; os.system('env')", **variables)
    assert dict(word.split("=") for word in printed if word.startswith("OCL_ICD")) == variables
