"""Probes on this node: which devices they use, whether they may run, and the workers that run them."""
