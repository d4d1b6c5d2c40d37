/** Acting on a run. Every action opens a dialog that says what it does and asks why; the run applies or refuses it. */

import type { ComponentChildren } from "preact";
import { useEffect, useState } from "preact/hooks";
import { post } from "./api";
import { count, joined } from "./format";
import { type Answer, useRun } from "./hooks";
import { Dialog, Few, Loaded, Problem } from "./parts";
import { link } from "./route";
import type { Fields, Forked, Receipt } from "./types";

export interface Action {
  label: string;
  explanation: string;
  tone?: "primary" | "danger";
  /** Something more to ask for, and the fields of the control that it gives, as JSON text. */
  input?: { label: string; fields: (text: string) => string };
}

const text = (label: string) => ({ label, fields: (text: string) => `"text": ${JSON.stringify(text)}` });

/** What was typed is sent as it is, because parsing it would round large integers. */
export const json = (label: string) => ({
  label: `${label}, as JSON`,
  fields(text: string) {
    JSON.parse(text);
    return `"value": ${text}`;
  },
});

export const ACTIONS: Record<string, Action> = {
  advise: { label: "Advise", explanation: "Running and future attempts get this text.", input: text("Advice") },
  tell_supervisor: { label: "Tell supervisor", explanation: "It wakes with this message.", input: text("Message") },
  pause_subgraph: { label: "Pause", explanation: "Nothing more starts here or downstream. Running work goes on." },
  resume_subgraph: { label: "Resume", explanation: "Work that was paused here or downstream may start again." },
  retry_operator: { label: "Retry", explanation: "Failed or cancelled work runs again, from its last checkpoint." },
  invalidate_result: {
    label: "Redo",
    explanation: "The result is discarded, and it and what depends on it are redone.",
  },
  cancel_operator: {
    label: "Cancel",
    explanation: "It stops, as does upstream work that nobody else needs.",
    tone: "danger",
  },
  stop: { label: "Stop", explanation: "The run ends as cancelled. Only a fork can go on from it.", tone: "danger" },
};

type Submit = (form: (name: string) => string, key: string) => Promise<void>;
type AskProps = { action: Action; subject: string; submit: Submit; children?: ComponentChildren };

function Ask(props: AskProps) {
  const [open, setOpen] = useState(false);
  return (
    <>
      <button type="button" class={props.action.tone} onClick={() => setOpen(true)}>
        {props.action.label}
      </button>
      {open && (
        <Dialog title={`${props.action.label}: ${props.subject}`} onClose={() => setOpen(false)}>
          <Form {...props} done={() => setOpen(false)} />
        </Dialog>
      )}
    </>
  );
}

const newKey = () => crypto.getRandomValues(new Uint32Array(4)).join("-");

function Form({ action, submit, done, children }: AskProps & { done: () => void }) {
  const [state, setState] = useState<{ key: string; busy?: boolean; error?: Error }>({ key: newKey() });
  function send(form: HTMLFormElement) {
    const { key } = state;
    setState({ key, busy: true });
    // If the answer was lost the key is kept, so that trying again cannot apply the control twice.
    submit((name) => String(new FormData(form).get(name) ?? ""), key).then(done, (error) =>
      setState({ key: error instanceof TypeError || error.status === 503 ? key : newKey(), error }),
    );
  }
  return (
    <form
      onSubmit={(event) => {
        event.preventDefault();
        send(event.currentTarget);
      }}
    >
      <p class="dim">{action.explanation}</p>
      {action.input && (
        <label>
          {action.input.label}
          <textarea name="input" rows={3} required />
        </label>
      )}
      <label>
        Reason
        <input name="reason" placeholder="For the audit trail" autocomplete="off" />
      </label>
      {children}
      <Problem error={state.error} />
      <footer>
        <button type="button" onClick={done}>
          Back
        </button>
        <button type="submit" class={`primary ${action.tone ?? ""}`} disabled={state.busy}>
          {action.label}
        </button>
      </footer>
    </form>
  );
}

/** A button for one control. Without an `action`, it is the usual one for the control's type. */
export function Control(props: { run: string; subject: string; control: Fields & { type: string }; action?: Action }) {
  const action = props.action ?? ACTIONS[props.control.type];
  const submit: Submit = async (form, key) => {
    const fields = JSON.stringify({ ...props.control, reason: form("reason") }).slice(1, -1);
    const body = `[{${[fields, action?.input?.fields(form("input")) ?? []].flat()}}]`;
    const receipt = await post<Receipt>({ run: props.run, route: "controls" }, body, key);
    if (!receipt.applied) throw new Error(`Refused: ${receipt.reason}`);
  };
  return action ? <Ask action={action} subject={props.subject} submit={submit} /> : null;
}

/** Forks at the page's position, redoing the selected operator, or else what failed. */
export function Fork() {
  const { run, route, snapshot } = useRun();
  const { at, operator, key } = route;
  const redo = operator ? [key ? [operator, key] : operator] : snapshot.totals.failures ? "failed" : [];
  const redone = operator ? `, and redoes ${operator}` : snapshot.totals.failures ? ", and redoes what failed" : "";
  const explanation = `A new run goes on from ${at ? `position ${at}` : "here"}${redone}. This one is not changed.`;
  const submit: Submit = async (form, key) => {
    const body = JSON.stringify({ at, redo, reason: form("reason") });
    location.assign(link({ run: (await post<Forked>({ run, route: "forks" }, body, key)).id ?? run }));
  };
  return (
    <Ask action={{ label: "Fork", explanation }} subject={run} submit={submit}>
      <Prospects run={run} request={JSON.stringify({ at, redo, dry_run: true })} />
    </Ask>
  );
}

function Prospects({ run, request }: { run: string; request: string }) {
  const [answer, setAnswer] = useState<Answer<Forked>>({});
  useEffect(() => {
    post<Forked>({ run, route: "forks" }, request, newKey()).then(
      (data) => setAnswer({ data }),
      (error) => setAnswer({ error }),
    );
  }, [run, request]);
  return (
    <Loaded answer={answer}>
      {({ prospects }) =>
        prospects.length ? (
          <Few title="Still to do in the fork" of={{ total: prospects.length, shown: prospects.slice(0, 8) }}>
            {({ operator, runs, held, reused }) => (
              <li key={operator}>
                <span class="name">{operator}</span>
                <span class="dim">
                  {joined(
                    runs.length && `runs ${count(runs.length, "time")}`,
                    held.length && "asks a person",
                    reused && `reuses ${count(reused, "result")}`,
                  ) || "waits for its inputs"}
                </span>
              </li>
            )}
          </Few>
        ) : (
          <p class="dim">It would run nothing. Select an operator to redo, or go back to an earlier position.</p>
        )
      }
    </Loaded>
  );
}
