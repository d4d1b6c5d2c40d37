"""A JSON Schema as a model's structured output."""

from typing import Any, Literal

from pydantic_ai import ModelRetry, NativeOutput, PromptedOutput, StructuredDict, ToolOutput

from streamgraph.values import encode, validator
from streamgraph.vocabulary.errors import BadValue

OutputMode = Literal["tool", "native", "prompted"]
MODES: dict[str, Any] = {"tool": ToolOutput, "native": NativeOutput, "prompted": PromptedOutput}
_FIELD = "response"


class Output:
    """With `asked`, the model is given the schema. Without, it keeps its own type, and must fit the schema too."""

    def __init__(self, schema: dict[str, Any], mode: OutputMode | None, *, asked: bool) -> None:
        self._check = validator(schema)
        self._wrapped = asked and schema.get("type") != "object"  # Providers take only objects.
        if self._wrapped:
            inner = {key: value for key, value in schema.items() if key != "$defs"}
            outer = {"type": "object", "properties": {_FIELD: inner}, "required": [_FIELD]}
            schema = {**outer, **{key: schema[key] for key in schema.keys() - inner.keys()}}
        self.type: Any = StructuredDict(dict(schema)) if asked else None
        if asked and mode:
            self.type = MODES[mode](self.type)

    def accept(self, output: Any) -> Any:
        """The result, or a request that the model repair it."""
        if self._wrapped:
            if _FIELD not in output:
                raise ModelRetry(f"Put the answer in the field {_FIELD!r}.")
            output = output[_FIELD]
        try:
            self._check(encode(output), bytes)
        except BadValue as error:
            raise ModelRetry(str(error)) from None
        return output
