"""The node's cards, the rails that they are on, and where their cables lead."""
