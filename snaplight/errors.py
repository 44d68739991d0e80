"""The errors that Snaplight raises. Each message is one line that names the cause."""

import re


class SnaplightError(Exception):
    """The base of every error below."""


class ModelError(SnaplightError, ValueError):
    """The model cannot be read, or uses something that is not supported."""


class InputError(SnaplightError, ValueError):
    """An input or an option does not suit the model."""


class TargetError(SnaplightError, ValueError):
    """The target is unknown, or is neither an Adreno OpenCL target nor a Hexagon one."""


class LoweringError(SnaplightError):
    """A function cannot become a correct kernel as it is scheduled."""


class DeviceError(SnaplightError):
    """No device was found, or the device cannot run the plan."""


def first_line(error: Exception) -> str:
    """Of another library's message, to quote in one of these."""
    # Relax spells out an operator's whole definition where it means its name.
    text = re.sub(r'ir\.Op\(.*?name="([\w.]+)".*?support_level=\d+\)', r"\1", str(error))
    return text.strip().partition("\n")[0][:300] or type(error).__name__
