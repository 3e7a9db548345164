"""The checks of `ringwatch doctor`, for a node or a job's container. Start at examination.py."""
