"""Runs launch plans on a phone, or on any Linux device that adb reaches."""
