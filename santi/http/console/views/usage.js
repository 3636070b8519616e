// Tokens and cost by UTC day and by model.

import { fetchPage } from "../api.js";
import { formatCost, formatCount, formatHitRate } from "../format.js";
import { useLiveQuery } from "../hooks.js";
import { EmptyState, ErrorMessage, html, SoulPicker } from "../ui.js";
import { useState } from "../vendor/preact-hooks.js";
import { DailyChart, formatDay, renderSwatch } from "./chart.js";

const DAY_COUNT = 30;
const MAX_SERIES = 5;
const DAY_MS = 86_400_000;
const NO_USAGE = { input: 0, output: 0, cached: 0, cost_usd: null, cost_partial: false };
const HEADINGS = ["Day", "Input", "Of it cached", "Output", "Hit rate", "Cost"];

const addUsage = (total, part) => ({
  ...total,
  input: total.input + part.input,
  output: total.output + part.output,
  cached: total.cached + part.cached,
  cost_usd: part.cost_usd === null ? total.cost_usd : (total.cost_usd ?? 0) + part.cost_usd,
  cost_partial: total.cost_partial || part.cost_partial,
});
const sumTokens = (day) => day.input + day.output;
const formatExactCount = (number) => number.toLocaleString("en");
const costFormat =
  new Intl.NumberFormat("en", { style: "currency", currency: "USD", maximumFractionDigits: 5 });
const TOKEN_SERIES = [
  { label: "Input", kind: "in", getValue: (day) => day.input },
  { label: "Output", kind: "out", getValue: (day) => day.output },
];

export function Usage() {
  const [soul, setSoul] = useState("");
  const { data: days, error } = useLiveQuery(() => loadUsage(soul), [soul], { everySeconds: 10 });
  const empty = html`<${EmptyState} icon="usage" title="No tokens used">
    The last ${DAY_COUNT} days are plotted here once a model has answered.
  <//>`;
  return html`<div class="page">
    <header class="top"><h1>Usage</h1><${SoulPicker} value=${soul} onChange=${setSoul} /></header>
    <${ErrorMessage} error=${error} />
    ${days && (days.some(sumTokens) ? html`<${Report} days=${days} />` : empty)}
  </div>`;
}

/** Load the usage of the last `DAY_COUNT` days, oldest first, summed over souls. */
async function loadUsage(soul) {
  const days = new Map();
  for (let daysAgo = DAY_COUNT - 1; daysAgo >= 0; daysAgo--) {
    const day = new Date(Date.now() - daysAgo * DAY_MS).toISOString().slice(0, 10);
    days.set(day, { day, rows: [], ...NO_USAGE });
  }
  const [oldest] = days.keys();
  for (let cursor = ""; cursor !== undefined; ) {
    const { rows, next } = await fetchPage("usage", { by: "model", soul, cursor, limit: 1000 });
    for (const { day, model, provider, tokens } of rows.filter((row) => days.has(row.day))) {
      days.get(day).rows.push({ model: model || provider || "Unrecorded", ...tokens });
      days.set(day, addUsage(days.get(day), tokens));
    }
    cursor = rows.at(-1)?.day >= oldest ? next : undefined;
  }
  return [...days.values()];
}

/** Return the total of each model, the most expensive first. */
function sumByModel(days) {
  return [...Map.groupBy(days.flatMap((day) => day.rows), (row) => row.model)]
    .map(([model, rows]) => rows.reduce(addUsage, { model, ...NO_USAGE }))
    .sort((a, b) => b.cost_usd - a.cost_usd || sumTokens(b) - sumTokens(a));
}

/** One series for each model that has a cost. Those past `MAX_SERIES` share the last series. */
function buildCostSeries(days) {
  const models = sumByModel(days).filter((each) => each.cost_usd > 0).map((each) => each.model);
  const groups = Map.groupBy(models, (_, index) => Math.min(index, MAX_SERIES - 1));
  return [...groups].map(([index, group]) => ({
    models: group,
    label: group.length > 1 ? "Others" : group[0],
    kind: `series-${index}`,
    getValue: ({ rows }) =>
      rows.filter((row) => group.includes(row.model)).reduce(addUsage, NO_USAGE).cost_usd ?? 0,
  }));
}

function Report({ days }) {
  const [chosenDay, setChosenDay] = useState("");
  const selectedDay = days.some((each) => each.day === chosenDay && sumTokens(each)) ? chosenDay : "";
  const onSelect = (day) => setChosenDay(day === selectedDay ? "" : day);
  const costSeries = buildCostSeries(days);
  const shared = { days, selectedDay, onSelect };
  const renderTotal = (title, span) => {
    const total = days.slice(-span).reduce(addUsage, NO_USAGE);
    return html`<div class="card">
      <dt class="meta">${title} · ${formatCost(total)}</dt>
      <dd>${formatCount(sumTokens(total))} <small>tokens</small></dd>
    </div>`;
  };
  return html`
    <dl class="figures">
      ${renderTotal("Today", 1)}
      ${renderTotal("7 days", 7)}
      ${renderTotal(`${DAY_COUNT} days`, DAY_COUNT)}
    </dl>
    ${costSeries.length > 0 && html`<${DailyChart} title="Cost per day" series=${costSeries}
      formatValue=${costFormat.format} ...${shared} />`}
    <${ModelTable} series=${costSeries} ...${shared} />
    <${DailyChart} title="Tokens per day" series=${TOKEN_SERIES} formatValue=${formatCount}
      ...${shared} />
    <div class="card daily">
      <table>
        <thead>
          <tr>${HEADINGS.map((h) => html`<th>${h}</th>`)}</tr>
        </thead>
        <tbody>
          ${days.filter(sumTokens).reverse().map((row) => html`<tr>
            <td>${formatDay(row.day)}</td>${[row.input, row.cached, row.output].map((n) => html`
              <td>${formatExactCount(n)}</td>`)}
            <td>${formatHitRate(row)}</td><td>${formatCost(row)}</td>
          </tr>`)}
        </tbody>
      </table>
    </div>`;
}

function ModelTable({ days, series, selectedDay, onSelect }) {
  const totals = sumByModel(days.filter(({ day }) => !selectedDay || day === selectedDay));
  const findKind = (model) => series.find(({ models }) => models.includes(model))?.kind ?? "";
  return html`<section class="card models" aria-label="By model">
    <div class="line">
      <strong>By model</strong>
      <select aria-label="Period" value=${selectedDay}
        onChange=${(event) => onSelect(event.target.value)}>
        <option value="">${DAY_COUNT} days</option>
        ${days.filter(sumTokens).reverse().map(({ day }) => html`
          <option value=${day}>${formatDay(day)}</option>`)}
      </select>
    </div>
    <table>
      <thead><tr><th>Model</th><th>Tokens</th><th>Cost</th></tr></thead>
      <tbody>
        ${totals.map((total) => html`<tr>
          <td>${renderSwatch(findKind(total.model))}${total.model}</td>
          <td>${formatCount(sumTokens(total))}</td><td>${formatCost(total)}</td>
        </tr>`)}
      </tbody>
    </table>
  </section>`;
}
