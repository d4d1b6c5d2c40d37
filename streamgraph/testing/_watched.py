"""A kind under observation. The kernel forgives much, such as calls after the end, that a kind still should not do."""

from collections.abc import Callable
from typing import Any, cast

import msgspec

from streamgraph.contract import Item, Key, Kind, Operator
from streamgraph.kernel import Node
from streamgraph.testing._audit import ONE_END
from streamgraph.testing._errors import LawBroken, require

ENCODES = "its state survives encoding"
ONCE = "it never declares the same work twice"
CANCELS = "it honours cancellation"

_HOOKS = ("on_start", "on_item", "on_size", "on_end", "on_result", "on_timer")


def watched(kind: type[Kind]) -> type[Kind]:
    """A subclass whose calls are checked, and whose state goes through its encoding after every hook."""

    def checked(name: str) -> Callable[..., None]:
        hook = getattr(kind, name)

        def call(self: Kind, op: Operator, *arguments: Any) -> None:
            if isinstance(op, _Witness):  # One of its hooks calls another.
                hook(self, op, *arguments)
            else:
                hook(self, _Witness(cast(Node, op)), *arguments)
                _pass_through_encoding(self, kind)

        return call

    return cast(type[Kind], type(kind.__name__, (kind,), {name: checked(name) for name in _HOOKS}))


def _pass_through_encoding(state: Kind, kind: type[Kind]) -> None:
    try:
        copy = msgspec.msgpack.decode(msgspec.msgpack.encode(state), type=kind)
    except (TypeError, OverflowError, msgspec.MsgspecError) as error:
        raise LawBroken(ENCODES, f"{state!r:.300}: {error}") from error
    for field in state.__struct_fields__:
        before, after = getattr(state, field), getattr(copy, field)
        if before != after:
            raise LawBroken(ENCODES, f"`{field}` was {before!r:.200}, and came back as {after!r:.200}")
        setattr(state, field, after)


class _Witness:
    """The operator, for the length of one hook. No hook follows the one in which it ends."""

    _ended_by = ""

    def __init__(self, node: Node) -> None:
        self._node = node

    def __getattr__(self, name: str) -> Any:
        return getattr(self._node, name)

    def run(self, key: Key, *arguments: Any, **options: Any) -> None:
        self._declare("run", key)
        step, earlier = options.get("step", 0), self._node.works.get(key.text)
        if earlier and earlier.step >= step:
            finding = f"it runs step {step} for key {key.text!r} after step {earlier.step}; each needs a higher `step`"
            raise LawBroken(ONCE, finding)
        self._node.run(key, *arguments, **options)

    def ask(self, subject: Item, **terms: Any) -> None:
        self._declare("ask", subject.key)
        self._node.ask(subject, **terms)

    def give(self, item: Item, *causes: Any, **notes: Any) -> None:
        node = self._node
        self._call("give", ends=not node.many)
        if node.many:
            fresh = item.key.text and item.key.text not in node.outputs
            require(fresh or node.end, ONE_END, f"each item needs a key of its own, but it gives {item.key.text!r}")
        if item.status == "completed" and node.many and self._is_cancelled(item.key):
            raise LawBroken(CANCELS, f"it gives a value for key {item.key.text!r}, whose work was cancelled")
        node.give(item, *causes, **notes)

    def finish(self, **options: Any) -> None:
        node = self._node
        self._call("finish", ends=True)
        require(node.many, ONE_END, "it calls finish, but a single-valued operator ends with give")
        promised = node.size in (None, len(node.outputs) + node.pending) or node.end or node.accepting
        require(promised, ONE_END, f"it said to expect {node.size} items, and finishes with {len(node.outputs)}")
        node.finish(**options)

    def abort(self, end: Item) -> None:
        self._call("abort", ends=True)
        self._node.abort(end)

    def _declare(self, method: str, key: Key) -> None:
        self._call(method, ends=False)
        require(
            not self._is_cancelled(key), CANCELS, f"it declares more work for key {key.text!r}, which was cancelled"
        )

    def _is_cancelled(self, key: Key) -> bool:
        work = self._node.works.get(key.text)
        return bool(work and work.result and work.result.status == "cancelled")

    def _call(self, method: str, *, ends: bool) -> None:
        require(not self._ended_by, ONE_END, f"it calls {method} after it has ended with {self._ended_by}")
        self._ended_by = method if ends else ""
