"""A cluster on one machine: the ranks that differ run as processes, and stand for the rest."""
