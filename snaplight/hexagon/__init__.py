"""What Hexagon kernels are made of: instructions, layouts, tensors and lowering."""
