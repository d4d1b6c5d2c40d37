"""Where each waiting lane is kept.

A lane stands in a queue only if nothing of its own stops it: its operator's limit, its workspace, or a pool that has
become too small for it. Otherwise it stands aside, blocks nobody and costs nothing until that changes. Changes are
noted in `changed` and filed at the next grant, so work that starts at once never enters a queue.
"""

from typing import Any

from streamgraph.scheduler._lanes import Lane, Lanes, Pool, Workspace
from streamgraph.scheduler._queue import Queue


class WaitingRoom:
    """The queues, and the lanes that are on their way into or out of them."""

    def __init__(self) -> None:
        self.queues: dict[tuple[tuple[Pool, ...], bool], Queue] = {}
        self.changed: Lanes = {}
        self.unexplained: Lanes = {}  # lanes whose reason to wait may be new

    def file_changes(self) -> None:
        while self.changed:
            changed, self.changed = self.changed, {}
            for lane in changed:
                self.file(lane)

    def file(self, lane: Lane[Any]) -> None:
        """Put a lane where its present state says it belongs."""
        startable = 0 if lane.pools and lane.outgrown() else lane.startable()
        if lane.workspace and not self._may_enter(lane, lane.workspace, startable):
            startable = 0
        returning = lane.returning > 0
        queue = lane.queue
        if queue and (not startable or queue.returning != returning):
            queue.remove(lane)
            if not queue.lanes:
                del self.queues[queue.pools, queue.returning]
        if startable:
            queue = self.queues.get((lane.pools, returning))
            if queue is None:
                queue = self.queues[lane.pools, returning] = Queue(lane.pools, returning)
            if lane.queue is None:
                queue.add(lane)
            queue.update(lane, startable)
        if lane.demand or lane.excuse:
            self.unexplained[lane] = None

    def call_next(self, workspace: Workspace) -> None:
        """Have the workspace's first waiter filed again."""
        if workspace.waiters:
            self.changed[next(iter(workspace.waiters))] = None

    def _may_enter(self, lane: Lane[Any], workspace: Workspace, startable: int) -> bool:
        if startable and not lane.returning:
            workspace.waiters.setdefault(lane)
            return not workspace.held and workspace.usable >= 1 and next(iter(workspace.waiters)) is lane
        if lane in workspace.waiters:
            del workspace.waiters[lane]
            self.call_next(workspace)
        return lane in workspace.holders
