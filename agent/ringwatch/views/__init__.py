"""A snapshot as people read it: on the page, and in `ringwatch status`."""
