"""The agent's process, and the one object that builds and runs its parts."""
