"""One module for each kind of ring."""
