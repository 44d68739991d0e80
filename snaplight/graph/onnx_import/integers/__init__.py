"""Quantised graphs, kept in integers from layer to layer."""
