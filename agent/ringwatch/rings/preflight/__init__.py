"""Preflight: the rings that `ringwatch probe` asks for.

The agent that receives the request splits the nodes into rings, and sends tasks to them (`run`, `tasks`).
One node of each ring coordinates it, and each node then grades its own lanes (`member`, `grading`, `soak`).
"""
