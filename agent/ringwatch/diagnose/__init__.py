"""Finds the cause of a failed job in its logs.

`files` reads the logs. `search` finds the messages that `signatures` describes. `inference` turns the matches
into causes, `ranking` puts the root cause first, and `advice` words the fix.
"""
