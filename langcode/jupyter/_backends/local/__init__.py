"""Kernels on this machine: how each one is started, and what they all share."""
