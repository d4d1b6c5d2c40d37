"""`accumulate`: one call for each batch of evidence, with the batch as a list in order of arrival.

A batch closes on whichever comes first: `count` values, `quiet` seconds with no new one, a value that matches `until`,
or the end of the inputs. No batch is empty. Single-valued inputs are evidence like any other.
"""

from streamgraph.contract import (
    Draft,
    Input,
    Item,
    Key,
    Kind,
    Operator,
    Options,
    PositiveAmount,
    PositiveCount,
    Predicate,
    Shape,
    list_of,
)


class AccumulateOptions(Options):
    count: PositiveCount | None = None
    """Close a batch at this many values."""
    quiet: PositiveAmount | None = None
    """Close a batch after this many seconds without a new value."""
    until: Predicate | None = None
    """Close a batch with a value that matches."""


class Accumulate(Kind):
    name = "accumulate"
    options = AccumulateOptions

    batch: list[Item] = []
    batches: int = 0

    @classmethod
    def shape(cls, draft: Draft) -> Shape:
        for each in draft.inputs:
            draft.check_fields(draft.options.until, each.schema, "until")
        return Shape(draft.call([draft.list_of(*(each.schema for each in draft.inputs))]), draft.name)

    def on_item(self, op: Operator, source: Input, item: Item) -> None:
        if item.status != "completed":
            return
        self.batch.append(item)
        options = op.options
        if len(self.batch) == options.count or (options.until is not None and op.test(item.value, options.until)):
            self._close_batch(op)
        elif options.quiet:
            op.set_timer(options.quiet)

    def on_timer(self, op: Operator) -> None:
        self._close_batch(op)

    def on_end(self, op: Operator, source: Input) -> None:
        if not op.open_inputs:
            self._close_batch(op)
            self._finish_if_done(op)

    def on_result(self, op: Operator, result: Item, step: int) -> None:
        op.give(result)
        self._finish_if_done(op)

    def _close_batch(self, op: Operator) -> None:
        op.set_timer(None)
        if self.batch:
            op.run(Key.at(self.batches), [list_of([item.value for item in self.batch])], self.batch)
            self.batch = []
            self.batches += 1

    def _finish_if_done(self, op: Operator) -> None:
        if not op.open_inputs and not op.pending:
            op.finish()
