"""Rings among agents. The clock, network and workers are passed in, so that a simulator can replace them."""
