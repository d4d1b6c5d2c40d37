"""The operator contract: all that a kind may use. The built-in kinds use nothing else."""

from streamgraph.contract._draft import Draft, Shape
from streamgraph.contract._items import WHOLE, Input, Item, Key
from streamgraph.contract._kind import Kind, Operator, Options
from streamgraph.contract._per_item import PerItem, obstacle, paired, row
from streamgraph.values import NOTHING, Ref, encode, list_of, record_of
from streamgraph.vocabulary.outcomes import Failure
from streamgraph.vocabulary.plans import Count, PositiveAmount, PositiveCount
from streamgraph.vocabulary.predicates import Predicate

__all__ = [
    "NOTHING",
    "WHOLE",
    "Count",
    "Draft",
    "Failure",
    "Input",
    "Item",
    "Key",
    "Kind",
    "Operator",
    "Options",
    "PerItem",
    "PositiveAmount",
    "PositiveCount",
    "Predicate",
    "Ref",
    "Shape",
    "encode",
    "list_of",
    "obstacle",
    "paired",
    "record_of",
    "row",
]
