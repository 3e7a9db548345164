"""The cluster around the node: its members, and the node conditions that Kubernetes is given."""
