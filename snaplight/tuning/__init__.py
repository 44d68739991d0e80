"""Searches the rules' plans by measuring them. `snaplight.tune` is the way in."""
