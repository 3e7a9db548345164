"""Collectors read the machine and return readings. They judge nothing."""
