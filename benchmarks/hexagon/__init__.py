"""Quantised layers and networks on Hexagon, in packets that qemu counts. Packets are not cycles."""
