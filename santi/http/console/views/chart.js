// A stacked bar chart with one bar for each UTC day.

import { html } from "../ui.js";

export const formatDay = (day) =>
  new Date(day).toLocaleDateString("en", { month: "short", day: "numeric", timeZone: "UTC" });

export const renderSwatch = (kind) => html`<i class="swatch ${kind}" />`;

/** Each of `series` has a `label`, a CSS class `kind`, and `getValue(day)`. The first is lowest. */
export function DailyChart({ title, days, series, formatValue, selectedDay, onSelect }) {
  const sumSeries = (day) => series.reduce((sum, { getValue }) => sum + getValue(day), 0);
  const maxValue = Math.max(...days.map(sumSeries));
  const step = 10 ** Math.floor(Math.log10(maxValue));
  const top = Math.ceil(maxValue / step) * step;
  const renderBar = (day) => html`
    <div title="${formatDay(day.day)}: ${formatValue(sumSeries(day))}"
      class=${day.day === selectedDay ? "selected" : ""} onClick=${() => onSelect(day.day)}>
      ${series.toReversed().map(({ kind, getValue }) => html`
        <i class=${kind} style=${{ height: `${(100 * getValue(day)) / top}%` }} />`)}
    </div>`;
  return html`<figure class="card" aria-label=${title}>
    <figcaption class="line">
      <strong>${title} (UTC)</strong>
      <span class="meta">
        ${series.map(({ label, kind }) => html`<span>${renderSwatch(kind)}${label}</span>`)}
      </span>
    </figcaption>
    <div class="plot" role="img" aria-label="${title}. The tables on this page have the figures.">
      <div class="scale">${[top, top / 2, 0].map((n) => html`<span>${formatValue(n)}</span>`)}</div>
      <div class="bars">${days.map(renderBar)}</div>
      <div class="dates">
        ${[0, days.length / 2, -1].map((index) => html`
          <span>${formatDay(days.at(index).day)}</span>`)}
      </div>
    </div>
  </figure>`;
}
