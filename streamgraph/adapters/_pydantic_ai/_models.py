"""What can be learned of a model without calling it: its keys, its price, and whether it streams."""

from collections.abc import Iterator
from typing import Any

from pydantic_ai import ModelResponse
from pydantic_ai.models import Model
from pydantic_ai.models.fallback import FallbackModel
from pydantic_ai.models.function import FunctionModel
from pydantic_ai.models.wrapper import WrapperModel


def members(model: object) -> Iterator[Model]:
    """The models that may serve a request."""
    if isinstance(model, WrapperModel):
        yield from members(model.wrapped)
    elif isinstance(model, FallbackModel):
        for each in model.models:
            yield from members(each)
    elif isinstance(model, Model):
        yield model


def keys_of(model: object) -> Iterator[str]:
    for client in (getattr(member, "client", None) for member in members(model)):
        yield from (key for name in ("api_key", "auth_token") if isinstance(key := getattr(client, name, None), str))


def listed_cost(model: Model, usage: Any) -> float | None:
    """What genai-prices says that a request costs; None if it does not know the model."""
    asked = ModelResponse(
        [], usage=usage, model_name=model.model_name, provider_name=model.system, provider_url=model.base_url
    )
    try:
        return float(asked.cost().total_price)
    except (LookupError, ValueError):
        return None


def can_stream(model: object) -> bool:
    return all(
        each.stream_function if isinstance(each, FunctionModel) else type(each).request_stream != Model.request_stream
        for each in members(model)
    )
