"""Finds the cause of a failed job in its logs.

`job_logs` reads a job: `files` opens the logs, and `traces` the ranks' dumps. `search` finds the messages
that `signatures` describes, and `recovery` drops those that the job got over. `inference` turns the matches
into causes, and `unrecognised` picks the error that fits none. `ranking` puts the root cause first, `waiting`
names the rank that the others waited for, and `advice` words the fix. `incidents` adds what the nodes'
histories have from that time.
"""
