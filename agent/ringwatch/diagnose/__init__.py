"""From a job's logs to its cause: `files` reads, `search` finds `signatures`, and `diagnosis` judges."""
