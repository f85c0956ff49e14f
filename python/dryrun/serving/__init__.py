"""Loads of requests and their latencies, for a real engine and for the planner alike."""
