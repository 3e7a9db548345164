"""Clears findings by hand, and tells which came straight back."""

import logging
from collections.abc import Awaitable, Callable, Sequence

from ringwatch.model.findings import Finding
from ringwatch.web.clear_messages import ClearReply, ClearRequest

log = logging.getLogger(__name__)


class ClearDesk:
    def __init__(
        self,
        keepers: Sequence[Callable[[Finding], None]],
        findings: Callable[[], Sequence[Finding]],
        commit: Callable[[], Awaitable[None]],
    ) -> None:
        """Each of the `keepers` forgets a finding. `commit` judges the node, and saves it."""
        self._keepers = keepers
        self._findings = findings
        self._commit = commit

    async def clear(self, request: ClearRequest) -> ClearReply:
        before = list(filter(request.matches, self._findings()))
        for finding in before:
            log.info("asked to clear %s: %s", finding.cause, finding.evidence)
            for forget in self._keepers:
                forget(finding)
        await self._commit()
        alike = [finding for finding in self._findings() if finding.cause == request.cause]
        remaining = list(filter(request.matches, alike))
        still_ill = {finding.place for finding in remaining}
        return ClearReply(
            cleared=[finding for finding in before if finding.place not in still_ill],
            remaining=remaining,
            elsewhere=[each.place or "the node" for each in alike if not request.matches(each)],
        )
