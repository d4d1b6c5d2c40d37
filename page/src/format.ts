/** Numbers, times and names as a person reads them. */

import type { Actor, Operator, Place, Snapshot, Usage } from "./types";

const short = new Intl.NumberFormat("en", { notation: "compact", maximumFractionDigits: 1 });

export const number = (value: number) => value.toLocaleString("en");
export const compact = (value: number) => short.format(value);
export const count = (value: number, noun: string) => `${number(value)} ${noun}${value === 1 ? "" : "s"}`;
export const dollars = (usd: number) => `$${usd && usd < 0.1 ? Number(usd.toPrecision(2)) : usd.toFixed(2)}`;
export const percent = (fraction: number) => `${100 * fraction}%`;
export const joined = (...parts: unknown[]) => parts.filter(Boolean).join(" · ");
export const place = ({ operator, key }: Place) => (key ? `${operator}[${key}]` : (operator ?? ""));
export const who = ({ kind, name }: Actor) => (name ? `${name} (${kind})` : kind);
export const clock = (time: number | null) => (time ? new Date(time * 1000).toLocaleTimeString("en-GB") : "");
export const cost = (usage: Usage | null) =>
  joined(usage?.tokens && `${compact(usage.tokens)}\u00a0tok`, usage?.usd && dollars(usage.usd));

export function moment(time: number): string {
  return new Date(time * 1000).toLocaleString("en-GB", { dateStyle: "medium", timeStyle: "short" });
}

/** `OperatorStarted` and `budget_exhausted` as words. */
export function words(name: string): string {
  const spaced = name.replace(/(?<=[a-z])(?=[A-Z])|_/g, " ").toLowerCase();
  return spaced.charAt(0).toUpperCase() + spaced.slice(1);
}

export function duration(seconds: number): string {
  if (seconds < 0.9995) return `${Math.max(0, Math.round(seconds * 1000))} ms`;
  if (seconds < 59.95) return `${Number(seconds.toFixed(1))} s`;
  const whole = Math.round(seconds);
  const [hours, minutes] = [Math.floor(whole / 3600), Math.floor(whole / 60) % 60];
  if (hours >= 48) return `${Math.floor(hours / 24)} d ${hours % 24} h`;
  return hours ? `${hours} h ${minutes} min` : `${minutes} min ${whole % 60} s`;
}

const WAITS: Record<string, string> = {
  input: "Waits for",
  gate: "Needs an answer",
  outcome_unknown: "Outcome unknown",
  permit: "Waits for a permit of",
  rate: "Rate limited by",
  cooldown: "Cooling down:",
  budget: "Waits for the budget of",
  backpressure: "Waits for room downstream",
  backlog: "Waits for the supervisor",
  supervisor: "Waits for the supervisor",
  retry: "Waits to retry",
  suspended: "Waits for the run to be resumed",
};

export const waitsFor = (reason: string, what?: string | null) =>
  `${WAITS[reason] ?? words(reason)} ${what ?? ""}`.trim();
export const settled = (operator: Operator) => Object.values(operator.items).reduce((sum, each) => sum + each, 0);
export const itemsOf = (operator: Operator) =>
  settled(operator) || operator.expected
    ? number(settled(operator)) + (operator.ended ? "" : ` of ${operator.expected ? number(operator.expected) : "?"}`)
    : "";

/** One line on what an operator is doing. It always says in words what the icon says. */
export function activity(operator: Operator, snapshot: Snapshot): string {
  const { name, status, wait, progress, error } = operator;
  const work = Object.hasOwn(snapshot.work, name) ? snapshot.work[name] : undefined;
  const waiting = wait && waitsFor(wait.reason, wait.resource);
  return joined(
    status === "waiting" && waiting
      ? waiting
      : work && work.running > 1
        ? `${number(work.running)} running`
        : words(status),
    work?.stopping && `${number(work.stopping)} stopping`,
    operator.items.failed && `${number(operator.items.failed)} failed`,
    snapshot.replacing.includes(name) && "being redone",
    status === "running" && ((operator.paused && "paused") || progress?.message || waiting?.toLowerCase()),
    status === "failed" && !operator.items.failed && error?.message,
  );
}
