/** The panel for one operator, or one of its items. */

import { useState } from "preact/hooks";
import { Control } from "./controls";
import { cost, count, duration, itemsOf, joined, number, place, settled, words } from "./format";
import { Contents } from "./history";
import { type Answer, useRun } from "./hooks";
import { Icon, IconButton, Status, shapeOf } from "./icons";
import { QuestionCards } from "./inbox";
import { Choice, Few, Loaded, mentioned, OperatorLink, Position, Progress, RunList, Search, Value } from "./parts";
import { go, linkWith } from "./route";
import { Causes } from "./summary";
import type { Detail, Entry, Item, Place } from "./types";

/** The tabs that list records, with the types that each shows. The first type is the one that is counted. */
const RECORDS: Record<string, string[]> = {
  Messages: ["MessageProduced"],
  Tools: ["ToolCalled", "ToolReturned"],
  Artifacts: ["ItemCompleted", "OperatorCompleted", "StepEnded"],
  Verdicts: ["VerdictReached"],
  Effects: ["EffectCommitted", "OutcomeUnknown", "OutcomeResolved"],
  Errors: ["AttemptFailed", "ItemFailed", "OperatorFailed"],
};
const BOOKKEEPING = [
  "tool",
  "call",
  "message",
  "source",
  "time",
  "inferred",
  "verdict",
  "label",
  "retry_at",
  "step",
  "items",
  "effects",
];

export function OperatorPanel({ answer }: { answer: Answer<Detail> }) {
  const { operator = "", key } = useRun().route;
  return (
    <>
      <header>
        <h2>
          {key ? <a href={linkWith({ key: undefined })}>{operator}</a> : operator}
          {key && `[${key}]`}
        </h2>
        {answer.data && <Status of={answer.data.why.status} pill />}
        <span class="grow" />
        <IconButton
          shape="close"
          label="Close the operator"
          onClick={() => go({ operator: undefined, key: undefined })}
        />
      </header>
      <Loaded answer={answer}>{(detail) => <Body of={detail} where={{ operator, key: key ?? null }} />}</Loaded>
    </>
  );
}

function Body({ of, where }: { of: Detail; where: Place }) {
  const { run, route, snapshot, canAct } = useRun();
  const { operator, why } = of;
  const hasItems = !where.key && (settled(operator) > 0 || why.attempts.shown.some((span) => span.key));
  const tabs = [
    ...(hasItems ? ["Items"] : []),
    "Why",
    ...(why.attempts.total ? ["Attempts"] : []),
    ...Object.keys(RECORDS).filter((tab) => RECORDS[tab]?.some((type) => of.records[type])),
    "Definition",
  ];
  const [chosen, choose] = useState(tabs[0] as string);
  const tab = tabs.includes(chosen) ? chosen : "Why";
  const own = (each: Place) => each.operator === where.operator && (!where.key || each.key === where.key);
  const questions = {
    run: snapshot.run,
    gates: snapshot.gates.filter(own),
    unknown_outcomes: snapshot.unknown_outcomes.filter(own),
    held_budgets: [],
  };
  const facts = [
    count(operator.attempts, "attempt"),
    itemsOf(operator) && `${itemsOf(operator)} items`,
    cost(operator.usage),
  ];
  return (
    <>
      <p class="dim">
        {joined(
          operator.kind,
          [operator.agent].flat().join(", "),
          operator.generation && `generation ${operator.generation}`,
          ...(where.key ? [] : facts),
        )}
      </p>
      {!where.key && <Progress of={operator} />}
      {operator.description && <p>{operator.description}</p>}
      <p class="summary">{why.summary}</p>
      {canAct && of.controls.length > 0 && (
        <div class="buttons">
          {of.controls.map((type) => (
            <Control
              key={type}
              run={run}
              subject={place(where)}
              control={{ type, operator: where.operator, key: route.key }}
            />
          ))}
        </div>
      )}
      <QuestionCards of={questions} canAct={canAct} at={route.at} />
      <nav class="segments" aria-label="About the operator">
        {tabs.map((name) => (
          <button key={name} type="button" aria-current={name === tab} onClick={() => choose(name)}>
            {name}
          </button>
        ))}
      </nav>
      {tab === "Items" && <Items of={of} />}
      {tab === "Why" && (
        <>
          <Causes of={why} />
          <Few title="Made from" of={why.inputs}>
            {mentioned}
          </Few>
          <Few title="What led to its start" of={why.started_by}>
            {(record) => mentioned({ ...record, detail: "" })}
          </Few>
        </>
      )}
      {tab === "Attempts" && <Attempts of={why.attempts} />}
      {tab === "Definition" && <Value of={of.definition} />}
      {RECORDS[tab] && (
        <RunList<Entry> key={tab} route="records" query={{ ...where, type: RECORDS[tab], limit: 20 }} empty="None.">
          {(records) => records.map((record) => <RecordCard key={record.position} of={record} />)}
        </RunList>
      )}
    </>
  );
}

function Items({ of }: { of: Detail }) {
  const [status, setStatus] = useState("");
  const [search, setSearch] = useState("");
  const operator = of.operator.name;
  return (
    <>
      <div class="toolbar">
        <Search label="Find a key" onChange={setSearch} />
        <Choice
          label="Status"
          options={["running", "waiting", "completed", "failed", "cancelled", "skipped", "blocked"]}
          value={status}
          onChange={setStatus}
        />
      </div>
      <RunList<Item> route="items" query={{ operator, status, search, limit: 50 }} empty="No item matches.">
        {(items) => (
          <ul class="lines items">
            {items.map(({ key, status, attempts, seconds, usage, detail }) => (
              <li key={key}>
                <a class={`name status tone-${shapeOf(status)}`} href={linkWith({ key })}>
                  <Icon shape={shapeOf(status)} />
                  {key}
                </a>
                <span class="dim small">
                  {joined(
                    words(status),
                    attempts > 1 && `${number(attempts)} attempts`,
                    attempts && duration(seconds),
                    cost(usage),
                  )}
                </span>
                <span class="detail">{detail}</span>
              </li>
            ))}
          </ul>
        )}
      </RunList>
    </>
  );
}

function Attempts({ of }: { of: Detail["why"]["attempts"] }) {
  return (
    <Few title="Latest first" of={of}>
      {(span) => (
        <li key={span.position}>
          <span>
            <Status of={span.status} /> {span.key && <OperatorLink of={span} />}{" "}
            <span class="dim">attempt {span.attempt}</span>
          </span>
          <Position of={span.position} />
          <span class="dim small whole">
            {joined(
              `Ran ${duration(span.ended - span.started)}`,
              span.waited_for && `waited ${duration(span.started - span.ready)} for ${span.waited_for}`,
              cost(span.usage),
            )}
          </span>
        </li>
      )}
    </Few>
  );
}

function RecordCard({ of }: { of: Entry }) {
  const { tool, label, verdict } = of.data;
  return (
    <article class="entry">
      <header>
        <span class="name">{String(tool ?? label ?? (of.key ? place(of) : ""))}</span>
        <span class="dim">{words(of.type)}</span>
        {verdict ? <Status of={String(verdict)} /> : of.status === "failed" && !of.error && <Status of="failed" />}
        <span class="grow" />
        <Position of={of.position} />
      </header>
      <Contents of={of} omit={BOOKKEEPING} />
    </article>
  );
}
