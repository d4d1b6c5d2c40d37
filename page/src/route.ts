/** Where the reader is, held in the address after `#`, so that every state of the page has a link. */

import { useEffect, useState } from "preact/hooks";
import { queryString, remember } from "./api";
import { exported, stopFor } from "./exported";

export interface Route {
  page?: "inbox";
  run?: string;
  view?: string;
  operator?: string;
  key?: string;
  at?: number;
  /** The cursor of a page of operators, in a run that has very many. */
  from?: string;
}

export function current(): Route {
  const { token, at, ...rest } = Object.fromEntries(new URLSearchParams(location.hash.replace(/^#\??/, "")));
  const route = { ...rest, run: exported?.run ?? rest.run, at: Number(at) >= 1 ? stopFor(Number(at)) : undefined };
  if (token) {
    remember(token);
    history.replaceState(null, "", link(route));
    dispatchEvent(new Event("signedin"));
  }
  return route;
}

export function link(route: Route): string {
  return `#${queryString({ ...route }).slice(1)}`;
}

/** A link that keeps the rest of the present route. */
export function linkWith(changes: Route): string {
  return link({ ...current(), ...changes });
}

/** With `replace`, the back button passes over this step, as suits a slider. */
export function go(changes: Route, replace = false) {
  if (replace) location.replace(linkWith(changes));
  else location.assign(linkWith(changes));
}

export function useRoute(): Route {
  const [route, setRoute] = useState(current);
  useEffect(() => {
    const follow = () => setRoute(current());
    addEventListener("hashchange", follow);
    follow();
    return () => removeEventListener("hashchange", follow);
  }, []);
  return route;
}
