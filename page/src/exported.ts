/** An exported file has no server. It holds the answers, and each long list whole, to be filtered and paged here. */

import type { Query, Question } from "./api";
import type { Actor, Fields, Page } from "./types";

type Key = [route: string, at: unknown, operator: unknown, key: unknown];
type Row = Fields & { position: number; actor?: Actor };

export let exported: { run: string; stops: number[]; answers: Map<string, unknown> } | undefined;

export async function unpack(base64: string) {
  const bytes = Uint8Array.from(atob(base64), (character) => character.charCodeAt(0));
  const file = await new Response(new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"))).json();
  const answers = file.answers.map(([key, answer]: [Key, unknown]) => [JSON.stringify(key), answer]);
  exported = { ...file, answers: new Map(answers) };
}

/** The first position from this one on that the page can show. */
export function stopFor(position: number): number {
  return exported ? (exported.stops.find((stop) => stop >= position) ?? position) : position;
}

export function answerFromFile({ route, query = {} }: Question): unknown {
  const held = (...key: Key) => exported?.answers.get(JSON.stringify(key));
  const at = Number(query.at ?? exported?.stops.at(-1));
  if (route === "session") return { name: null, read_only: true };
  if (route === "record" || route === "gate") {
    const { items } = held("records", null, null, null) as Page<Row & { data: Fields }>;
    if (route === "record") return items[Number(query.position) - 1];
    return { subject: items.find((each) => each.data.gate === query.gate)?.value };
  }
  const answer = held(route, at, query.operator, query.key) ?? held(route, null, null, null);
  if (!answer) throw new Error("This file does not hold that at this position. `streamgraph serve` can show it.");
  return Object.hasOwn(answer, "items") ? pageOf((answer as Page<Row>).items, at, query) : answer;
}

function pageOf(rows: Row[], at: number, query: Query): Page<Row> {
  const fits = (wanted: Query[string], value: unknown) =>
    !wanted || value === undefined || [wanted].flat().includes(value as string);
  const found = rows.filter(
    (row) =>
      row.position <= at &&
      ["operator", "key", "type", "status"].every((name) => fits(query[name], row[name])) &&
      fits(query.actor, row.actor?.kind) &&
      String(row.key).includes(String(query.search ?? "")),
  );
  if (query.order === "newest") found.reverse();
  const start = Number(query.cursor ?? 0);
  const end = start + Number(query.limit);
  return { items: found.slice(start, end), total: found.length, next: end < found.length ? String(end) : null };
}
