// Unsubmitted input, retained across navigation and reloads in the tab's session storage.

import { useState } from "./vendor/preact-hooks.js";

const oversizedDrafts = new Map(); // Drafts over the storage quota last until a reload.

/**
 * Like `useState`, for a JSON value stored under `name`. The setter takes a value, or a function of
 * the stored value. Setting `undefined` or `""` deletes the draft.
 */
export function useDraft(name, defaultValue = "") {
  const [, rerender] = useState();
  const key = `santi.draft.${name}`;
  const readDraft = () =>
    oversizedDrafts.get(key) ?? JSON.parse(sessionStorage.getItem(key)) ?? defaultValue;
  function setDraft(update) {
    writeDraft(key, typeof update === "function" ? update(readDraft()) : update);
    rerender({});
  }
  return [readDraft(), setDraft];
}

function writeDraft(key, value) {
  oversizedDrafts.delete(key);
  sessionStorage.removeItem(key);
  if (value === undefined || value === "") return;
  try {
    sessionStorage.setItem(key, JSON.stringify(value));
  } catch {
    oversizedDrafts.set(key, value);
  }
}
