"""Torch modules of advmimo's own, and what is known of a loaded one."""
