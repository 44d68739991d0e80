"""Writes loop nests of HVX intrinsic calls: the parts that the integer rules share."""
