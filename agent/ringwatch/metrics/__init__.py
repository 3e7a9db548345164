"""Turns a snapshot into Prometheus text."""
