// Runs the operator's actions, and displays the latest failure in exactly one element.

import { publishChange } from "./api.js";
import { escapeControls } from "./format.js";
import { h } from "./vendor/preact.js";
import { useLayoutEffect, useRef, useState } from "./vendor/preact-hooks.js";

const STALE_VIEW_STATUSES = [404, 409];

// The failure is stored outside the component that ran the action, since a reload may unmount it.
let failure = null;
const outlets = []; // The render callbacks of the mounted `ActionFailure` components.

// A double click or a held key activates a button once. Otherwise the repeat would run the action
// again, confirm it, or activate the button that has replaced the first under the pointer or focus.
for (const type of ["click", "keydown"]) addEventListener(type, ignoreRepeat, { capture: true });

function ignoreRepeat(event) {
  const isRepeat = event.detail > 1 || (event.repeat && event.key === "Enter");
  if (!isRepeat || !event.target.closest("button:not(.pager *)")) return;
  event.preventDefault();
  event.stopPropagation();
}

function setFailure(error) {
  failure = error;
  for (const rerender of outlets) rerender({});
}

export const clearFailure = () => setFailure(null);
export const clearConnectionFailure = () => failure?.isConnectionError && clearFailure();

/** `run(work)` ignores calls while one is running. `ActionFailure` displays what `work` throws. */
export function useAction() {
  const [busy, setBusy] = useState(false);
  const isRunning = useRef(false);
  async function run(work) {
    if (isRunning.current) return;
    isRunning.current = true;
    setBusy(true);
    clearFailure();
    try {
      await work();
    } catch (error) {
      setFailure(error);
      if (STALE_VIEW_STATUSES.includes(error.status)) publishChange({ type: "resync" });
    }
    isRunning.current = false;
    setBusy(false);
  }
  return { run, busy };
}

/**
 * Display the latest failure. The application shell has one instance. A form or a modal dialog may
 * mount another, which replaces it until it unmounts. Mounting or unmounting clears the failure.
 */
export function ActionFailure() {
  const [, rerender] = useState();
  useLayoutEffect(() => {
    outlets.push(rerender);
    clearFailure();
    return () => {
      outlets.splice(outlets.indexOf(rerender), 1);
      clearFailure();
    };
  }, []);
  if (!failure || outlets.at(-1) !== rerender) return null;
  return h("div", { class: "failure error-message line" },
    h("p", { class: "grow", role: "alert" }, escapeControls(failure.message)),
    h("button", { type: "button", class: "quiet", onClick: clearFailure }, "Dismiss"));
}
