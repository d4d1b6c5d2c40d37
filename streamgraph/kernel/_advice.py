"""Free text for an operator's attempts. Each attempt may read each piece once; the log says whether any did."""

from __future__ import annotations

from typing import TYPE_CHECKING

import msgspec

from streamgraph.kernel._lifecycle import Attempt

if TYPE_CHECKING:
    from streamgraph.kernel._node import Node


class Advice(msgspec.Struct):
    text: str
    key: str | None
    cause: int
    accounted_for: bool = False


def unread(attempt: Attempt) -> list[Advice]:
    return [each for each in attempt.node.advice[attempt.advice_read :] if each.key in (None, attempt.work.key.text)]


def deliver(attempt: Attempt) -> None:
    node, key = attempt.node, attempt.work.key.text or None
    for advice in unread(attempt):
        advice.accounted_for = True
        causes, data = (attempt.id, advice.cause), {"text": advice.text}
        node.kernel.record("AdviceDelivered", node.name, causes, key=key, attempt=attempt.number, data=data)
    attempt.advice_read = len(node.advice)


def report_undelivered(node: Node) -> None:
    for advice in node.advice:
        if not advice.accounted_for:
            advice.accounted_for = True
            node.kernel.record(
                "AdviceUndelivered", node.name, (advice.cause,), key=advice.key, data={"text": advice.text}
            )
