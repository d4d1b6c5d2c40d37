"""What the two joins share: with `per_key`, each fires once for every item key instead of once in all."""

from streamgraph.contract import Draft, Input, Item, Key, Kind, Operator, Options, first_key, paired, row


class JoinOptions(Options):
    per_key: bool = False
    """Join the inputs' items that share a key, rather than everything."""


class Join(Kind):
    agents = (0, 0)

    fired: dict[str, None] = {}

    @classmethod
    def origin(cls, draft: Draft) -> str | None:
        if not draft.options.per_key:
            return None
        origin = draft.paired_origin()
        if origin is None:
            message = "`per_key` needs inputs with many values, but each input has one"
            draft.reject("nothing_to_pair", message, "Leave out `per_key`.", "per_key")
        return origin or draft.name

    def on_arrival(self, op: Operator, source: Input, item: Item | None) -> None:
        """Without `per_key`: an item has arrived, or with None, more is known of an input's size or end."""

    def join_row(self, op: Operator, key: Key, cells: list[Item | None]) -> bool:
        """With `per_key`: give this key's item if that can be done now, and say whether it was."""
        raise NotImplementedError

    def on_item(self, op: Operator, source: Input, item: Item) -> None:
        if not op.many:
            self.on_arrival(op, source, item)
        elif source.many:
            self._try_row(op, item.key)

    def on_size(self, op: Operator, source: Input) -> None:
        if not op.many:
            self.on_arrival(op, source, None)

    def on_end(self, op: Operator, source: Input) -> None:
        if not op.many:
            self.on_arrival(op, source, None)
            return
        for key in paired(op):
            self._try_row(op, key)
        if not op.open_inputs:
            op.finish(tolerant=True)

    def _try_row(self, op: Operator, key: Key) -> None:
        if key.text not in self.fired and self.join_row(op, first_key(op, key), row(op, key)):
            self.fired[key.text] = None
