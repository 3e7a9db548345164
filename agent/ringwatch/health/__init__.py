"""Judges the node by its own readings: pure rules, the engine that runs them, and the node's fitness."""
