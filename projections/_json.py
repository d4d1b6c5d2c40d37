"""The JSON form of every read model: a struct is an object with all of its fields, whatever its stored layout."""

from typing import Any

import msgspec

from streamgraph.values import encode, jsonable

_NUMBERS = (int, float, bool)
_LARGE = 1e300


def as_json(model: Any) -> Any:
    """Any read model, record, outcome, receipt or value, or a list or dict of them, as what strict JSON can hold."""
    kind = type(model)
    # Nearly everything is JSON already, and is spared the way through the stored form.
    if model is None or (kind is str and model.isascii()) or (kind in _NUMBERS and -_LARGE < model < _LARGE):
        return model
    if isinstance(model, dict):
        fields = {name: as_json(value) for name, value in model.items()}
        return fields if all(type(name) is str and name.isascii() for name in fields) else _as_stored(fields)
    if isinstance(model, (list, tuple)):
        return [as_json(value) for value in model]
    if own := getattr(kind, "_json_fields", None):  # Its JSON form is more than its stored fields.
        return as_json(own(model))
    if isinstance(model, msgspec.Struct):
        return {name: as_json(getattr(model, name)) for name in model.__struct_fields__}
    return _as_stored(model)


def _as_stored(value: Any) -> Any:
    no_blobs: dict[bytes, bytes] = {}
    return jsonable(encode(value), no_blobs.__getitem__)
