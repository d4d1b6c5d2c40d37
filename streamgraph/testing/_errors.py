"""How the kit reports a fault."""

import traceback
from pathlib import Path


class LawBroken(AssertionError):
    """Something that must always hold did not. Once shrunk, it has a story and a line that reproduces it."""

    def __init__(self, law: str, finding: str, story: str = "", reproduce: str = "") -> None:
        super().__init__(law, finding, story, reproduce)
        self.law, self.finding, self.story, self.reproduce = law, finding, story, reproduce

    def __str__(self) -> str:
        parts = [f"broken law: {self.law}\n{self.finding}", self.story]
        return "\n\n".join(filter(None, [*parts, self.reproduce and f"To reproduce it:\n    {self.reproduce}"]))


def require(holds: object, law: str, finding: str) -> None:
    if not holds:
        raise LawBroken(law, finding)


def as_broken(error: Exception) -> LawBroken:
    """Any other exception breaks a law too. Naming its function keeps shrinking from drifting to another fault."""
    if isinstance(error, LawBroken):
        return error
    frame = traceback.extract_tb(error.__traceback__)[-1]
    kind = type(error).__name__
    broken = LawBroken(f"no {kind} in {frame.name}", f"{kind}: {error} ({Path(frame.filename).name}:{frame.lineno})")
    broken.__cause__ = error
    return broken
