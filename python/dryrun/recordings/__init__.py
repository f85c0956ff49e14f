"""Reads what Ascend's profiler recorded on a real card, and turns it into an overlay."""
