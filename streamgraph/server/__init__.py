"""The HTTP API and the inspector page. Serving needs the `server` extra; exporting a page as one file does not."""

from typing import TYPE_CHECKING, Any

from streamgraph.server._export import export_html

if TYPE_CHECKING:
    from streamgraph.server._app import Caller, create_app, tokens

__all__ = ["Caller", "create_app", "export_html", "tokens"]


def __getattr__(name: str) -> Any:
    if name not in __all__:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from streamgraph.server import _app

    return getattr(_app, name)
