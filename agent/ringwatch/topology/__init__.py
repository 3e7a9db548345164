"""The node's NICs, the rails that they are on, and where their cables lead."""
