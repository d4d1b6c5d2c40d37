/** The operators as a compact table: the graph's alternative. */

import { useState } from "preact/hooks";
import { activity, cost, itemsOf, number } from "./format";
import { shapeFor } from "./graph";
import { useRun } from "./hooks";
import { Icon } from "./icons";
import { Choice, Elapsed, Empty, Progress, Search, Table } from "./parts";
import { linkWith } from "./route";

export function List({ lineage }: { lineage?: string[] }) {
  const { snapshot, route } = useRun();
  const [status, setStatus] = useState("");
  const [search, setSearch] = useState("");
  const all = Object.values(snapshot.operators);
  const shown = all.filter(
    (each) => (!status || each.status === status) && `${each.group ?? ""}/${each.name}`.includes(search),
  );
  const statuses = [...new Set([...all.map((each) => each.status), status])].filter(Boolean).sort();
  return (
    <>
      <div class="toolbar">
        <Search label="Find an operator" onChange={setSearch} />
        <Choice label="Status" options={statuses} value={status} onChange={setStatus} />
      </div>
      <Table columns={["Operator", "Kind", "Status", "Items", ">Attempts", ">Time", ">Cost"]}>
        {shown.map((each) => (
          <tr
            key={each.name}
            aria-current={each.name === route.operator}
            class={lineage?.includes(each.name) ? "lit" : ""}
          >
            <td>
              {each.group && <span class="dim">{each.group} / </span>}
              <a class="name row" href={linkWith({ operator: each.name, key: undefined })}>
                {each.description || each.name}
              </a>
            </td>
            <td class="dim">{each.kind}</td>
            <td class="wide">
              <span class={`status tone-${shapeFor(each)}`}>
                <Icon shape={shapeFor(each)} />
                {activity(each, snapshot)}
              </span>
            </td>
            <td>
              <Progress of={each} /> {itemsOf(each)}
            </td>
            <td class="figure">{each.attempts ? number(each.attempts) : ""}</td>
            <td class="figure">{each.status !== "unknown" && <Elapsed of={each} />}</td>
            <td class="figure">{cost(each.usage)}</td>
          </tr>
        ))}
      </Table>
      {!shown.length && <Empty>No operator matches.</Empty>}
    </>
  );
}
