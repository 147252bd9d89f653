"""Desired configuration in, running servers out."""
