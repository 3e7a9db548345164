"""The rules that decide who is at fault. They do no I/O and never wait. docs/rings.md explains them."""
