"""What Hexagon kernels are made of: layouts, tensors and lowering."""
