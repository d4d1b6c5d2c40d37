"""What `ask` needs to build its assistant, now and at a later `resume` or `fork`."""

import os
from typing import Any, Self

import msgspec

from streamgraph.assistant import Assistant
from streamgraph.cli._code import Code


class Setup(msgspec.Struct, tag="ask", omit_defaults=True):
    """What was typed, and where. It is stored with each run, so that `resume` and `fork` find the catalog again."""

    folder: str
    catalog: str | None
    agents: str | None
    model: str | None
    limits: dict[str, Any]
    replans: int

    @classmethod
    def recall(cls, source: str | None) -> Self | None:
        """None unless `ask` started the run that has this source."""
        try:
            return msgspec.json.decode(source or "", type=cls)
        except msgspec.DecodeError:
            return None

    def as_text(self) -> str:
        return msgspec.json.encode(self).decode()

    def assistant(self, db: str, grace: float, budget: dict[str, Any] | None = None) -> Assistant:
        if os.path.isdir(self.folder):
            os.chdir(self.folder)
        code = Code(self.agents, catalog=self.catalog)
        catalog, settings = code.whole_catalog(self.limits), code.host_settings()
        return Assistant(
            db, catalog, model=self.model, budget=budget, replans=self.replans, shutdown_grace=grace, **settings
        )
