/** The small pieces that views share. Recorded text only ever becomes text nodes: never markup, links or sources. */

import type { ComponentChildren } from "preact";
import { useLayoutEffect, useRef, useState } from "preact/hooks";
import { get, pathOf, type Query, type Question } from "./api";
import { duration, number, percent, place, settled, words } from "./format";
import { type Answer, useAnswer, usePulse, useRun } from "./hooks";
import { IconButton, shapeOf } from "./icons";
import { linkWith } from "./route";
import type { Listing, Mention, Operator, Page, Place, Some } from "./types";

type Children = { children: ComponentChildren };

export const statusOf = (run: Pick<Listing, "status" | "suspended">) => (run.suspended ? "suspended" : run.status);

export function Empty({ children }: Children) {
  return <p class="empty">{children}</p>;
}

export function Problem({ error }: { error?: Error }) {
  const text = error instanceof TypeError ? "The server cannot be reached." : error?.message;
  return error ? (
    <p class="problem" role="alert">
      {text}
    </p>
  ) : null;
}

export function Loaded<T>({ answer, children }: { answer: Answer<T>; children: (data: T) => ComponentChildren }) {
  if (answer.data !== undefined) return <>{children(answer.data)}</>;
  return answer.error ? <Problem error={answer.error} /> : <p class="empty loading">Loading…</p>;
}

/** A heading over the first few of something. With none, nothing. */
export function Few<T>(props: { title: string; of: Some<T>; children: (each: T) => ComponentChildren }) {
  const { total, shown } = props.of;
  return total ? (
    <section>
      <h3>{props.title}</h3>
      <ul class="lines">{shown.map(props.children)}</ul>
      {total > shown.length && <p class="dim small">and {number(total - shown.length)} more</p>}
    </section>
  ) : null;
}

type PagedProps<T> = { empty: string; children: (items: T[], total: number | null) => ComponentChildren };

export function Paged<T>(props: PagedProps<T> & { question: Question; version: number; counted?: boolean }) {
  const { question } = props;
  const list = pathOf({ ...question, query: { ...question.query, at: undefined } });
  const [trail, setTrail] = useState({ list, cursors: [] as string[] });
  const cursors = trail.list === list ? trail.cursors : [];
  const query = { limit: 100, ...question.query, cursor: cursors.at(-1) };
  const answer = useAnswer<Page<T>>({ ...question, query }, props.version);
  const turn = (cursors: string[]) => setTrail({ list, cursors });
  const skipped = cursors.length * query.limit;
  return (
    <Loaded answer={answer}>
      {({ items, total, next }) => (
        <>
          {items.length ? props.children(items, total) : <Empty>{props.empty}</Empty>}
          {(next || skipped > 0) && (
            <nav class="pager" aria-label="Pages">
              {number(skipped + 1)}–{number(skipped + items.length)}
              {props.counted && ` of ${number(total ?? 0)}`}
              <IconButton
                shape="left"
                label="Previous page"
                disabled={!skipped}
                onClick={() => turn(cursors.slice(0, -1))}
              />
              <IconButton
                shape="right"
                label="Next page"
                disabled={!next}
                onClick={() => next && turn([...cursors, next])}
              />
            </nav>
          )}
        </>
      )}
    </Loaded>
  );
}

/** One of the lists of the run on the page. */
export function RunList<T>({ route, query, ...rest }: PagedProps<T> & { route: string; query?: Query }) {
  const scope = useRun();
  const question = { run: scope.run, route, query: { ...query, at: scope.route.at } };
  return <Paged<T> question={question} version={scope.version} counted {...rest} />;
}

export function Choice(props: { label: string; options: string[]; value: string; onChange: (value: string) => void }) {
  return (
    <select
      aria-label={props.label}
      value={props.value}
      onChange={(event) => props.onChange(event.currentTarget.value)}
    >
      <option value="">Any {props.label.toLowerCase()}</option>
      {props.options.map((option) => (
        <option key={option} value={option}>
          {words(option)}
        </option>
      ))}
    </select>
  );
}

export function Search({ label, onChange }: { label: string; onChange: (text: string) => void }) {
  return (
    <input
      type="search"
      aria-label={label}
      placeholder={label}
      onInput={(event) => onChange(event.currentTarget.value)}
    />
  );
}

export function Table({ columns, children }: Children & { columns: string[] }) {
  return (
    <table>
      <thead>
        <tr>
          {columns.map((name) => (
            <th key={name} class={name.startsWith(">") ? "figure" : ""}>
              {name.replace(">", "")}
            </th>
          ))}
        </tr>
      </thead>
      <tbody>{children}</tbody>
    </table>
  );
}

/** A recorded value. If it came clipped, `whole` asks for what holds it in full. */
export function Value({ of, whole }: { of: unknown; whole?: Question }) {
  const [full, setFull] = useState<Answer<{ value?: unknown; subject?: unknown }>>({});
  const value = full.data ? (full.data.value ?? full.data.subject) : of;
  const clip = full.data ? undefined : (of as { $clipped?: { characters?: unknown; start?: unknown } })?.$clipped;
  const clipped = typeof clip?.start === "string";
  const load = () =>
    whole &&
    get<object>(whole).then(
      (data) => setFull({ data }),
      (error) => setFull({ error }),
    );
  return (
    <>
      <pre class="value">
        {clipped ? `${clip.start}…` : typeof value === "string" ? value : JSON.stringify(value, null, 2)}
      </pre>
      {clipped && whole && (
        <button type="button" class="link" onClick={load}>
          Show all{typeof clip.characters === "number" && ` ${number(clip.characters)} characters`}
        </button>
      )}
      <Problem error={full.error} />
    </>
  );
}

export function OperatorLink({ of }: { of: Place }) {
  return of.operator ? (
    <a class="name" href={linkWith({ operator: of.operator, key: of.key ?? undefined })}>
      {place(of)}
    </a>
  ) : null;
}

export function Position({ of }: { of: number }) {
  return (
    <a class="position" href={linkWith({ at: of })} title="Show the run as it was then">
      #{of}
    </a>
  );
}

export function mentioned(record: Mention) {
  return (
    <li key={record.position}>
      <span>
        <OperatorLink of={record} /> <span class="dim">{words(record.type)}</span>
      </span>
      <Position of={record.position} />
      {record.detail && <span class="detail">{record.detail}</span>}
    </li>
  );
}

/** How long something took, or has been going. Only a live run's clock moves on by itself. */
export function Elapsed({ of }: { of: { started: number | null; ended: number | null } }) {
  const { snapshot, route } = useRun();
  if (of.started === null) return null;
  if (of.ended === null && snapshot.status === "running" && !snapshot.suspended && !route.at)
    return <Since time={of.started} />;
  return <>{duration((of.ended ?? snapshot.updated ?? of.started) - of.started)}</>;
}

function Since({ time }: { time: number }) {
  usePulse(1000);
  return <>{duration(Math.max(1, Math.round(Date.now() / 1000 - time)))}</>;
}

/** Its items by status, or else the progress that its agent reported. */
export function Progress({ of }: { of: Operator }) {
  const reported = !of.ended && !of.expected && !settled(of) && of.progress?.total;
  const parts = reported ? { running: Math.min(of.progress?.done ?? 0, reported) } : of.items;
  const total = reported || Math.max(of.expected ?? 0, settled(of) * (of.ended || of.expected ? 1 : 1.25));
  return total ? (
    <span class="progress" aria-hidden="true">
      {Object.entries(parts).map(([status, amount]) => (
        <i key={status} class={`tone-${shapeOf(status)}`} style={{ width: percent(amount / total) }} />
      ))}
    </span>
  ) : null;
}

export function Dialog({ title, onClose, children }: Children & { title: string; onClose: () => void }) {
  const dialog = useRef<HTMLDialogElement>(null);
  useLayoutEffect(() => {
    dialog.current?.showModal();
    dialog.current?.querySelector<HTMLElement>("textarea, input")?.focus();
  }, []);
  return (
    <dialog ref={dialog} aria-label={title} onClose={onClose}>
      <header>
        <h2>{title}</h2>
        <IconButton shape="close" label="Close" onClick={() => dialog.current?.close()} />
      </header>
      {children}
    </dialog>
  );
}
