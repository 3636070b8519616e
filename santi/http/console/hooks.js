// Hooks that synchronize views with the server.

import { bus, fetchPage } from "./api.js";
import { useEffect, useRef, useState } from "./vendor/preact-hooks.js";

const MIN_RELOAD_INTERVAL_MS = 700;

/**
 * Return the result of `load`, reloaded after overview events that match `when` and every
 * `everySeconds`. Loads never overlap and are at least `MIN_RELOAD_INTERVAL_MS` apart.
 */
export function useLiveQuery(load, inputs, { when = () => false, everySeconds = 30, hidden } = {}) {
  const cacheKey = JSON.stringify(inputs);
  const [state, setState] = useState({});
  useEffect(() => {
    let [disposed, busy, stale] = [false, false, false];
    async function refresh() {
      stale = true;
      if (busy) return;
      busy = true;
      while (stale && !disposed) {
        stale = false;
        const outcome = await load().then(
          (data) => ({ data, error: null }),
          (error) => ({ error }),
        );
        if (disposed) return;
        setState((old) => ({ ...(old.cacheKey === cacheKey && old), ...outcome, cacheKey }));
        await new Promise((resolve) => setTimeout(resolve, MIN_RELOAD_INTERVAL_MS));
      }
      busy = false;
    }
    function handleEvent({ detail }) {
      if (detail.type === "resync") setState(clearConnectionError);
      if (detail.type === "resync" || when(detail)) refresh();
    }
    const tick = () => (hidden || !document.hidden) && refresh();
    const timer = everySeconds && setInterval(tick, everySeconds * 1000);
    bus.addEventListener("change", handleEvent);
    refresh();
    return () => {
      disposed = true;
      clearInterval(timer);
      bus.removeEventListener("change", handleEvent);
    };
  }, [cacheKey]);
  const setData = (data) => setState({ data, cacheKey }); // For the response to a mutation.
  return { ...(state.cacheKey === cacheKey && state), setData };
}

const clearConnectionError = (state) =>
  state.error?.isConnectionError ? { ...state, error: null } : state;

/** Return one auto-reloading page of a list. `load(cursor)` returns `{rows, next}`. */
export function usePages(load, inputs, options) {
  const cacheKey = JSON.stringify(inputs);
  const [pagination, setPagination] = useState({});
  const cursors = pagination.cacheKey === cacheKey ? pagination.cursors : [];
  const live = useLiveQuery(() => load(cursors.at(-1)), [cacheKey, cursors], options);
  const navigateTo = (cursors) => () => setPagination({ cacheKey, cursors });
  return {
    ...live,
    back: cursors.length > 0 && navigateTo(cursors.slice(0, -1)),
    forward: live.data?.next && navigateTo([...cursors, live.data.next]),
  };
}

export function useList(path, query, options) {
  return usePages(
    (cursor) => fetchPage(path, { limit: 50, ...query, cursor }), [path, query], options,
  );
}

/** Run `work(signal)` while the tab is visible: all tabs share six connections to a host. */
export function useWhileVisible(work, inputs) {
  const [visible, setVisible] = useState(!document.hidden);
  useListener(document, "visibilitychange", () => setVisible(!document.hidden));
  useEffect(() => {
    if (!visible) return;
    const controller = new AbortController();
    work(controller.signal);
    return () => controller.abort();
  }, [visible, ...inputs]);
}

export function useListener(target, type, listener) {
  const latest = useRef();
  latest.current = listener;
  useEffect(() => {
    const handleEvent = (event) => latest.current(event);
    target.addEventListener(type, handleEvent);
    return () => target.removeEventListener(type, handleEvent);
  }, []);
}

export const matchEventTypes =
  (...types) =>
  (event) =>
    types.includes(event.type);
