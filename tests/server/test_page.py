"""The page in a real Chromium, against a real `streamgraph serve`. Every test fails on an error in the page."""

import asyncio
import os
import re
import shutil
import sys
from urllib.parse import urlencode

import pytest
import pytest_asyncio
from playwright.async_api import expect
from server.parts import approval, at_gate, echo, finished, in_doubt, out_of_budget, recording
from support import check_replays, until

import streamgraph as sg
from benchmarks.workloads.inspector import TOKEN, chromium, serving
from streamgraph.projections.importers import import_recording
from streamgraph.server import export_html

pytestmark = [
    pytest.mark.asyncio(loop_scope="module"),
    pytest.mark.skipif(not (shutil.which("chromium") or os.environ.get("CI")), reason="chromium is not on the PATH"),
]
shared = pytest_asyncio.fixture(scope="module", loop_scope="module")
expect.set_options(timeout=30_000)

VIEWS = ("Graph", "List", "Timeline", "Usage", "Revisions", "Audit", "Records")
MARKUP = '</script><img src="x.png" onerror="document.title=1"><b id="made">[link](x)</b><!--'


@shared
async def host(tmp_path_factory):
    async with sg.Host(tmp_path_factory.mktemp("page") / "runs.db", shutdown_grace=0) as host:
        yield host
    check_replays(host.db)


@shared
async def address(host):
    async with serving(host.db) as address:
        yield address


@shared
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    page, faults = await browser.new_page(viewport={"width": 1280, "height": 800}, reduced_motion="reduce"), []
    page.on("pageerror", lambda error: faults.append(error))
    page.on("console", lambda message: "Failed to load resource" in message.text or faults.append(message.text))
    yield page
    await page.close()
    assert faults == []


async def visit(page, address, **route):
    await page.goto(f"{address}#{urlencode({'token': TOKEN, **route})}")


def node(page, name):
    return page.locator(".node").filter(has=page.get_by_text(name, exact=True).and_(page.locator("b")))


async def act(within, label, reason, **fields):
    """Press a button, and confirm its dialog."""
    await within.get_by_role("button", name=label, exact=True).click()
    dialog = within.page.get_by_role("dialog")
    for name, text in {**fields, "reason": reason}.items():
        await dialog.locator(f"[name={name}]").fill(text)
    await dialog.get_by_role("button", name=label, exact=True).click()
    return dialog


async def tour(page):
    """Open every view, and give all their text."""
    seen = ""
    for number, view in enumerate(VIEWS, 1):
        await page.keyboard.press(str(number))
        await expect(page.locator(f"main.{view.lower()}:not(:has(.loading))")).to_be_visible()
        assert not await page.locator("main [role=alert]").count()
        seen += await page.locator("main").text_content()
    return seen


async def test_watching_a_live_run_answering_its_gate_and_travelling_back(page, address, host):
    go_on = asyncio.Event()

    async def draft(ctx: sg.Context) -> str:
        await ctx.progress(1, 2, "outlining")
        await go_on.wait()
        return "the draft"

    g = sg.Graph("writing")
    g.output = g.task("ship", echo, g.gate("review", g.task("draft", draft), prompt="Ship it?"))
    run = await host.start(g, id="live")
    await visit(page, address, run="live")
    await expect(node(page, "draft")).to_contain_text("Running · outlining")
    assert TOKEN not in page.url
    place = await node(page, "ship").bounding_box()

    go_on.set()
    await expect(node(page, "review")).to_contain_text("Needs an answer")
    await expect(page.locator(".question")).to_contain_text("the draft")
    await act(page.locator(".question"), "Approve", "it reads well")
    assert await run.result() == "the draft"
    await expect(node(page, "ship")).to_contain_text("Completed")
    assert await node(page, "ship").bounding_box() == place

    opened = (await until(run, "GateOpened")).position
    await page.get_by_label("Log position").fill(str(opened))
    await expect(node(page, "ship")).to_contain_text("Pending")
    await expect(page.locator(".question")).to_contain_text("Ship it?")
    assert not await page.get_by_role("button", name="Approve").count()
    await page.keyboard.press("[")
    await expect(page).to_have_url(re.compile(f"at={opened - 1}$"))
    await page.reload()
    await expect(node(page, "review")).to_contain_text("Pending")
    await page.keyboard.press("l")
    await page.keyboard.press("6")
    await expect(page.locator("main")).to_contain_text("it reads well")


async def test_it_survives_a_restart_of_the_server(page, host):
    run = await at_gate(host, "patient")
    async with serving(host.db) as address:
        await visit(page, address, run="patient")
        await expect(node(page, "review")).to_contain_text("Needs an answer")
    await expect(page.get_by_role("status")).to_have_text("Reconnecting…")
    await expect(node(page, "draft")).to_contain_text("Completed")
    await run.control(await approval(run))
    await run.result()
    async with serving(host.db, int(address.rpartition(":")[2].strip("/"))):
        await expect(node(page, "ship")).to_contain_text("Completed")
        await expect(page.get_by_role("status")).to_have_text("Latest")


async def test_signing_in_and_clearing_the_inbox(page, address, host):
    doubt, budget = await in_doubt(host, "doubt"), await out_of_budget(host, "budget")
    await page.goto(address)
    await page.get_by_label("Token").fill(TOKEN)
    await page.keyboard.press("Enter")
    await expect(page.get_by_role("row", name="doubt")).to_contain_text("Needs you")
    await page.keyboard.press("i")
    await act(page.locator(".question", has_text="charge the card"), "It happened", "the bank has it", input='"paid"')
    await act(page.locator(".question", has_text="Budget held"), "Raise", "worth it", input="100")
    assert (await doubt.result(), await budget.result()) == ("paid", 5)


async def test_steering_with_reasons_and_forking(page, address, host):
    run = await at_gate(host, "steered")
    await visit(page, address, run="steered", operator="ship")
    panel, heading = page.get_by_label("Operator", exact=True), page.locator(".heading")
    await act(panel, "Advise", "a", input="Be brief")
    await act(panel, "Pause", "b")
    await expect(node(page, "ship")).to_contain_text("Paused")
    await act(panel, "Resume", "c")
    await act(heading, "Stop", "d")
    await expect(heading).to_contain_text("Cancelled")
    sent = [(it.controls[0]["type"], it.controls[0]["reason"], it.applied) for it in (await run.snapshot()).controls]
    assert sent == [
        ("advise", "a", True),
        ("pause_subgraph", "b", True),
        ("resume_subgraph", "c", True),
        ("stop", "d", True),
    ]
    await act(heading, "Fork", "second thoughts")
    await expect(heading).to_contain_text("forked from steered")
    await expect(heading).to_contain_text("Suspended")


async def test_a_map_is_one_node_that_opens_into_items_and_lineage_is_lit(page, address, host):
    await finished(host, "a/map", 120)
    await visit(page, address, run="a/map")
    await node(page, "square").click()
    await expect(page.get_by_label("Pages", exact=True)).to_contain_text("50 of 120")
    await page.get_by_label("Status").select_option("failed")
    await page.locator(".items").get_by_role("link", name="3", exact=True).click()
    await expect(page.locator(".summary")).to_have_text("square[3] failed: ValueError: three is unlucky")
    await page.keyboard.press("j")
    await expect(page.locator(".node.lit b")).to_have_text(["square", "add"])


async def test_groups_fold_and_open(page, address, host):
    g = sg.Graph("grouped")
    g.output = g.task("last", echo, g.task("two", echo, g.task("one", echo, g.input, group="in"), group="in"))
    await (await host.start(g, 1, id="grouped")).result()
    await visit(page, address, run="grouped")
    await page.get_by_label("Fold in").click()
    await expect(page.locator(".node b")).to_have_text(["in", "last"])
    await node(page, "in").click()
    await expect(page.locator(".node b")).to_have_text(["one", "two", "last"])


async def test_an_imported_recording(page, address, host, tmp_path):
    import_recording(recording(tmp_path), host.db, id="recorded")
    await visit(page, address, run="recorded")
    await page.locator(".node").click()
    await page.get_by_role("button", name="Tools").click()
    await expect(page.locator(".entry")).to_contain_text("list_files")
    assert "This recording has no times." in await tour(page)
    assert not await page.locator(".heading button").count()


async def test_the_exported_file_opens_offline_and_travels_in_time(page, host, tmp_path):
    await finished(host, "exported")
    file, requests = tmp_path / "run.html", []
    command = (sys.executable, "-m", "streamgraph", "export", "exported", str(file), "--html", "--db", host.db)
    assert await (await asyncio.create_subprocess_exec(*command)).wait() == 0
    page.on("request", lambda request: requests.append(request.url))
    await page.context.set_offline(True)
    await page.goto(file.as_uri())
    await node(page, "square").click()
    await page.get_by_role("button", name="Errors").click()
    await expect(page.locator(".entry")).to_contain_text("three is unlucky")
    seen = await tour(page)
    assert "Critical path" in seen and "Longest tool calls" in seen
    await page.keyboard.press("1")
    await page.get_by_label("Log position").fill("2")
    await expect(node(page, "add")).to_contain_text("Pending")
    assert requests == [file.as_uri()] and not await page.locator(".heading button").count()


@pytest.mark.parametrize("exported", [False, True])
async def test_markup_from_agents_is_only_text(page, address, host, tmp_path, exported):
    async def hostile(ctx: sg.Context) -> dict:
        await ctx.progress(MARKUP)
        await ctx.emit(MARKUP)
        await ctx.tool_called(MARKUP, "call", {MARKUP: MARKUP})
        await ctx.usage(tokens=1, model=MARKUP)
        return {"$clipped": MARKUP}

    g, id, requests = sg.Graph(MARKUP), f"{MARKUP}{exported}", []
    g.task("constructor", echo, g.task("__proto__", echo, g.input))
    g.output = g.gate("review", g.task(MARKUP, hostile, group="<i>group"), prompt=MARKUP)
    run = await host.start(g, id=id, owner=MARKUP, labels={MARKUP: MARKUP})
    await until(run, "GateOpened")
    await run.control(sg.PauseSubgraph(reason=MARKUP))
    page.on("request", lambda request: requests.append(request.url))
    if exported:
        export_html(host.db, id, tmp_path / "run.html")
        await page.goto((tmp_path / "run.html").as_uri())
    else:
        await visit(page, address, run=id)
    await expect(page.locator(".question .prompt")).to_have_text(MARKUP)
    await expect(page.locator(".node")).to_have_count(4)
    await node(page, MARKUP).click()
    for tab in ("Messages", "Tools", "Artifacts"):
        await page.get_by_role("button", name=tab).click()
        await expect(page.locator(".entry .value").first).to_contain_text("</script><img")
    assert (await tour(page)).count(MARKUP) >= len(VIEWS)
    assert not await page.locator("img, #made, a[href]:not([href^='#'])").count()
    assert [url for url in requests[1:] if not url.startswith(f"{address}api/")] == []
    assert "streamgraph" in await page.title()
