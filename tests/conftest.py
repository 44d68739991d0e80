import os

# No test may reach the developer's own adb server or phones. Those of adb name a fake or a sandboxed one.
os.environ["ADB"] = os.devnull
