/** The store's runs, newest first. */

import { useState } from "preact/hooks";
import { duration, moment } from "./format";
import { usePulse } from "./hooks";
import { Icon, Status } from "./icons";
import { Choice, Paged, Search, statusOf, Table } from "./parts";
import { link } from "./route";
import type { Listing } from "./types";

const STATUSES = [
  "running",
  "closing",
  "completed",
  "failed",
  "cancelled",
  "budget_exhausted",
  "blocked",
  "imported",
  "exported",
];

export function Runs({ asking }: { asking: string[] }) {
  const [status, setStatus] = useState("");
  const [owner, setOwner] = useState("");
  const [label, setLabel] = useState("");
  const query = { status, owner, label: label.includes("=") ? label : "", limit: 50 };
  const empty = status || owner || label ? "No run matches." : "This store has no runs yet.";
  return (
    <main class="sheet">
      <header class="toolbar">
        <h1>Runs</h1>
        <Choice label="Status" options={STATUSES} value={status} onChange={setStatus} />
        <Search label="Owner" onChange={setOwner} />
        <Search label="Label, as name=value" onChange={setLabel} />
      </header>
      <Paged<Listing> question={{ route: "runs", query }} version={usePulse()} empty={empty}>
        {(runs) => (
          <Table columns={["Run", "Status", "Graph", "Owner", "Labels", ">Started", ">Took"]}>
            {runs.map((run) => (
              <tr key={run.id}>
                <td>
                  <a class="name row" href={link({ run: run.id })}>
                    {run.id}
                  </a>
                </td>
                <td>
                  <Status of={statusOf(run)} />{" "}
                  {asking.includes(run.id) && (
                    <span class="status pill tone-person">
                      <Icon shape="person" />
                      Needs you
                    </span>
                  )}
                </td>
                <td>{run.graph}</td>
                <td>{run.owner}</td>
                <td>
                  <Labels of={run} />
                </td>
                <td class="figure dim">{run.created ? moment(run.created) : ""}</td>
                <td class="figure dim">{run.ended && duration(run.ended - run.created)}</td>
              </tr>
            ))}
          </Table>
        )}
      </Paged>
    </main>
  );
}

export function Labels({ of }: { of: Listing }) {
  return (
    <>
      {Object.entries(of.labels).map(([name, value]) => (
        <span key={name} class="chip">
          {name}={value}
        </span>
      ))}
    </>
  );
}
