/** The frame around every page: signing in, the top bar, the theme and the list of shortcuts. */

import { render } from "preact";
import { useEffect, useState } from "preact/hooks";
import { remember } from "./api";
import { exported, unpack } from "./exported";
import { number } from "./format";
import { useAnswer, useEvent, useKeys, usePulse } from "./hooks";
import { Icon, IconButton } from "./icons";
import { Inbox } from "./inbox";
import { Dialog } from "./parts";
import { link, type Route, useRoute } from "./route";
import { Run } from "./run";
import { Runs } from "./runs";
import type { Page, Questions, Session } from "./types";

const SHORTCUTS = [
  ["r i", "Runs, inbox"],
  ["1 – 7", "The views of a run"],
  ["j k", "Next and previous operator"],
  ["[ ]", "One position back and forward"],
  ["l", "The latest position"],
  ["+ - f", "Zoom the graph, and fit it"],
  ["Esc", "Close the operator"],
  ["t", "Light or dark"],
];

function Root() {
  const [signIns, setSignIns] = useState(0);
  const [signedOut, setSignedOut] = useState(false);
  useEvent("signedout", () => setSignedOut(true));
  useEvent("signedin", () => {
    setSignedOut(false);
    setSignIns(signIns + 1);
  });
  const route = useRoute();
  return signedOut ? <SignIn again={signIns > 0} /> : <App key={signIns} route={route} />;
}

function App({ route }: { route: Route }) {
  const pulse = usePulse();
  const session = useAnswer<Session>({ route: "session" }, pulse).data;
  const inbox = useAnswer<Page<Questions>>(exported ? undefined : { route: "inbox" }, pulse, 10).data;
  const [helping, setHelping] = useState(false);
  const canAct = session?.read_only === false;
  const page = route.run === undefined ? (route.page ?? "runs") : undefined;
  useKeys({
    "?": () => setHelping(true),
    t: switchTheme,
    r: () => location.assign(link({})),
    i: () => location.assign(link({ page: "inbox" })),
  });
  useEffect(() => {
    document.title = `${inbox?.total ? `(${inbox.total}) ` : ""}${route.run ?? page} · streamgraph`;
  }, [route.run, page, inbox?.total]);
  return (
    <>
      <header class="top">
        <Brand />
        {!exported && (
          <nav aria-label="Pages of the store">
            <a href={link({})} aria-current={page === "runs"}>
              Runs
            </a>
            <a href={link({ page: "inbox" })} aria-current={page === "inbox"}>
              Inbox {inbox?.total ? <span class="badge">{number(inbox.total)}</span> : null}
            </a>
          </nav>
        )}
        <span class="grow" />
        {session?.read_only && <span class="chip">{exported ? "Exported file" : "Read-only"}</span>}
        <IconButton shape="theme" label="Light or dark" onClick={switchTheme} />
        <IconButton shape="unknown" label="Keyboard shortcuts" onClick={() => setHelping(true)} />
      </header>
      {route.run !== undefined && <Run key={route.run} run={route.run} route={route} mayAct={canAct} />}
      {page === "inbox" && <Inbox canAct={canAct} />}
      {page && page !== "inbox" && <Runs asking={inbox?.items.map((each) => each.run.id) ?? []} />}
      {helping && (
        <Dialog title="Keyboard shortcuts" onClose={() => setHelping(false)}>
          <ul class="lines">
            {SHORTCUTS.map(([keys, meaning]) => (
              <li key={keys}>
                {meaning}
                <kbd>{keys}</kbd>
              </li>
            ))}
          </ul>
        </Dialog>
      )}
    </>
  );
}

function Brand() {
  return (
    <span class="brand">
      <Icon shape="logo" />
      streamgraph
    </span>
  );
}

function SignIn({ again }: { again: boolean }) {
  return (
    <form
      class="sign-in"
      onSubmit={(event) => {
        event.preventDefault();
        remember(String(new FormData(event.currentTarget).get("token")));
        dispatchEvent(new Event("signedin"));
      }}
    >
      <Brand />
      <p class="dim">
        Open the link that <code>streamgraph serve</code> printed, or give its token.
      </p>
      <label>
        Token
        <input name="token" type="password" pattern="[!-~]+" autocomplete="off" required />
      </label>
      {again && <p class="problem">The server does not take that token.</p>}
      <button type="submit" class="primary">
        Sign in
      </button>
    </form>
  );
}

function switchTheme() {
  const { dataset } = document.documentElement;
  const dark = dataset.theme ? dataset.theme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  dataset.theme = dark ? "light" : "dark";
  if (!exported) localStorage.setItem("streamgraph theme", dataset.theme);
}

async function start(page: HTMLElement) {
  if (page.dataset.answers) await unpack(page.dataset.answers);
  else document.documentElement.dataset.theme = localStorage.getItem("streamgraph theme") ?? "";
  render(<Root />, page);
}

start(document.getElementById("page") as HTMLElement);
