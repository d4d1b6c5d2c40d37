"""Answer support tickets: route each one, and have replies to complaints drafted and reviewed until they pass.

streamgraph run router.py
streamgraph run router.py '["Where is my invoice?", "The app crashes on start"]'
"""

from dataclasses import dataclass, replace

import streamgraph as sg

INBOX = ["Where is my invoice?", "The export crashes on large files", "I was charged twice"]

# What a reply must do, and a sentence that does it. In real use, `triage`, `draft` and `review` are models.
HOUSE_STYLE = {"apologise": "We are sorry.", "say what happens next": "We will write again within a day."}


@dataclass
class Reply:
    ticket: str
    text: str = ""
    objection: str | None = None
    status: str = "draft"


async def inbox(tickets: list[str] | None) -> list[Reply]:
    return [Reply(ticket) for ticket in (INBOX if tickets is None else tickets)]


async def triage(reply: Reply) -> str:
    return "question" if reply.ticket.endswith("?") else "complaint"


async def look_up(reply: Reply) -> Reply:
    topic = "billing" if "invoice" in reply.ticket.lower() else "getting started"
    return replace(reply, text=f"The help page on {topic} explains this.")


async def draft(reply: Reply) -> Reply:
    text = f"{reply.text} {HOUSE_STYLE[reply.objection]}" if reply.objection else "Thank you for telling us."
    return replace(reply, text=text)


async def review(reply: Reply) -> Reply:
    objection = next((rule for rule, sentence in HOUSE_STYLE.items() if sentence not in reply.text), None)
    return replace(reply, objection=objection, status="draft" if objection else "ready")


async def outbox(answers: list[Reply], apologies: list[Reply]) -> str:
    return "\n\n".join(f"> {reply.ticket}\n{reply.text}" for reply in answers + apologies)


graph = sg.Graph("router")
tickets = graph.task("inbox", inbox, graph.input)
route = graph.route("triage", triage, tickets.items, branches=["question", "complaint"])
answers = graph.map("answer", look_up, route["question"])
apologies = graph.loop(
    "apologise",
    [draft, review],
    route["complaint"],
    until=sg.field("status") == "ready",
    max_rounds=5,
    on_max_rounds="fail",
)
graph.output = graph.task("outbox", outbox, answers, apologies)
