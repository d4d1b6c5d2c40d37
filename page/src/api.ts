/** Talking to the server. Paths are relative, so the page works wherever it is mounted. */

import { answerFromFile, exported } from "./exported";

export type Query = Record<string, string | number | boolean | string[] | null | undefined>;
/** What is asked: a route of the API, or of one run in it. */
export type Question = { run?: string; route: string; query?: Query };

const TOKEN = `streamgraph token ${location.pathname}`;

export class Refused extends Error {
  constructor(
    readonly status: number,
    message: string,
  ) {
    super(message);
  }
}

export function remember(token: string) {
  localStorage.setItem(TOKEN, token);
}

export function queryString(query: Query): string {
  const pairs = Object.entries(query).flatMap(([name, values]) =>
    [values ?? []].flat().flatMap((value) => (value === "" ? [] : [[name, String(value)]])),
  );
  return pairs.length ? `?${new URLSearchParams(pairs)}` : "";
}

export function pathOf({ run, route, query = {} }: Question): string {
  return `api/${run === undefined ? "" : `runs/${encodeURIComponent(run)}/`}${route}${queryString(query)}`;
}

async function request(question: Question, init: RequestInit & { headers?: Record<string, string> } = {}) {
  const token = localStorage.getItem(TOKEN);
  const headers = { ...init.headers, ...(token && { Authorization: `Bearer ${token}` }) };
  const response = await fetch(pathOf(question), { ...init, headers });
  if (response.ok) return response;
  if (response.status === 401) dispatchEvent(new Event("signedout"));
  const body = await response.json().catch(() => ({}));
  throw new Refused(response.status, body.detail ?? response.statusText);
}

export async function get<T>(question: Question): Promise<T> {
  return exported ? (answerFromFile(question) as T) : (await request(question)).json();
}

/** `body` is JSON text. Sent again with the same `key`, a control is applied only once. */
export async function post<T>(question: Question, body: string, key: string): Promise<T> {
  const headers = { "Content-Type": "application/json", "Idempotency-Key": key };
  const answer = await (await request(question, { method: "POST", body, headers })).json();
  dispatchEvent(new Event("changed"));
  return answer;
}

/** Calls `moved` whenever the run does. True once the run has ended, false if the stream broke off first. */
export async function watch(run: string, moved: () => void, signal: AbortSignal): Promise<boolean> {
  // An `EventSource` could not send the token.
  const response = await request({ run, route: "events", query: { records: false } }, { signal });
  const reader = response.body?.pipeThrough(new TextDecoderStream()).getReader();
  for (let chunk = await reader?.read(); chunk?.value; chunk = await reader?.read()) {
    moved();
    if (chunk.value.includes("event: end\n")) return chunk.value.includes('"ended": true');
  }
  return false;
}
