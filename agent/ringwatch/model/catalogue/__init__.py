"""Every cause that a finding can have. docs/findings.md is generated from this package."""

from ringwatch.model.catalogue import bus, doctor, drift, gpu, job, kernel, network, node, paddle, peers, ring
from ringwatch.model.findings import Cause

CATALOGUE = {
    cause.name: cause
    for module in (ring, peers, paddle, gpu, kernel, bus, network, drift, node, job, doctor)
    for cause in vars(module).values()
    if isinstance(cause, Cause)
}
