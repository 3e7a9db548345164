"""The rules that decide who is at fault. They do no I/O and never wait.

Both ends of a failed hop become suspects. Each runs a `check`: trials with two distant witnesses, which must
pass with each other, and with the mates on its own leaf. The conclusion has one of these scopes.

- `node`: it fails with the witnesses and its mates, always in one direction, and a mate passes with another.
- `domain`: it passes only inside its leaf, or its mates fail too. With no known mate, see `failing_peers`.
- `path`: it fails with one partner only, while both pass with a witness.
- `unresolved`: no pair of witnesses passes, or its mates are silent or busy.

`hysteresis` then raises and clears the fault. `flaky` counts the lost hops of a port that passes its checks.
"""
