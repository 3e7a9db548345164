"""Rings on request. The agent that is asked only hands out errands, so that rings run side by side."""
