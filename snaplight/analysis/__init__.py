"""What a function computes, read from its iterators and access patterns, and what a kernel costs."""
