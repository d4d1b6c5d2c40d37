"""The JSON form of every read model: a struct is an object with all of its fields, whatever its stored layout."""

from typing import Any

import msgspec

from streamgraph.values import encode, jsonable


def as_json(model: Any) -> Any:
    """Any read model, record, outcome, receipt or value, or a list or dict of them, as what strict JSON can hold."""
    no_blobs: dict[bytes, bytes] = {}
    return jsonable(encode(_by_name(model)), no_blobs.__getitem__)


def _by_name(model: Any) -> Any:
    if own := getattr(type(model), "_json_fields", None):  # Its JSON form is more than its stored fields.
        return _by_name(own(model))
    match model:
        case dict():
            return {name: _by_name(value) for name, value in model.items()}
        case list() | tuple():
            return [_by_name(value) for value in model]
        case msgspec.Struct():
            return _by_name(msgspec.structs.asdict(model))
    return model
