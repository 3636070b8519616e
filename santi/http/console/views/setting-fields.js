// The fields that souls and strands share.

import { get } from "../api.js";
import { Field } from "../forms.js";
import { useLiveQuery } from "../hooks.js";
import { html } from "../ui.js";

export function NameField({ form, ...props }) {
  return html`<${Field} label="Name" maxlength="80" ...${form.bindField("name")} ...${props} />`;
}

export function DirectoryField({ form, fallback }) {
  return html`<${Field} label="Directory" placeholder=${fallback ?? "None"} autocapitalize="off"
    hint="An absolute path on the server's host. Commands start there, and may write there."
    ...${form.bindField("directory")} />`;
}

/** `fallback` is the profile that applies if none is selected, unless that is the server's. */
export function ModelField({ form, fallback }) {
  const { provider, models = {} } = useLiveQuery(() => get("status"), []).data ?? {};
  const formatProfile = (name) => (models[name] ? `${name} · ${models[name]}` : name);
  // The selected profile may have been removed from the configuration.
  const names = new Set([...Object.keys(models), form.values.provider].filter(Boolean));
  const options = [
    ["", `Default (${formatProfile(fallback ?? provider ?? "…")})`],
    ...[...names].map((name) => [name, formatProfile(name)]),
  ];
  return html`<${Field} label="Model" options=${options} ...${form.bindField("provider")} />`;
}
