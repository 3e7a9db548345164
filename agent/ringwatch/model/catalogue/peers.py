"""The causes that keep agents from talking to each other."""

from ringwatch.model.findings import Cause, Component, Severity
from ringwatch.model.rings import Mismatch

ANSWER_AGAIN = "Within a minute or two of those peers answering again."

TOKEN_MISMATCH = Cause(
    "token_mismatch",
    Severity.WARNING,
    Component.RING,
    meaning="Many peers have another token than this agent, so the links to them are not tested.",
    fix="Give every agent the same `RINGWATCH_TOKEN` or `token_file`. To change it without a gap, "
    "follow the rotation in docs/security.md.",
    clears=ANSWER_AGAIN,
)
CLOCK_SKEW = Cause(
    "clock_skew",
    Severity.WARNING,
    Component.RING,
    meaning="This node's clock is over 5 minutes from that of many peers. They refuse its requests as "
    "too old or too new, so the links to them are not tested.",
    fix="Compare `date -u` with a peer's, and repair the time service. `timedatectl` shows its state.",
    clears=ANSWER_AGAIN,
)
TLS_MISMATCH = Cause(
    "tls_mismatch",
    Severity.WARNING,
    Component.RING,
    meaning="This agent cannot speak TLS with many peers, so the links to them are not tested.",
    fix="Turn TLS on for every agent, renew their certificates, or correct `tls_ca_file`.",
    clears=ANSWER_AGAIN,
)

BY_MISMATCH = {Mismatch.TOKEN: TOKEN_MISMATCH, Mismatch.CLOCK: CLOCK_SKEW, Mismatch.TLS: TLS_MISMATCH}
