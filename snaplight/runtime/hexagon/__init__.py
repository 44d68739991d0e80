"""Links Hexagon kernels and runs them in qemu."""
