// Sorts the tables of a report, opens a layer to show its neurons, and saves lists of inputs.
"use strict";

function createElement(tag, properties, ...children) {
  const element = Object.assign(document.createElement(tag), properties);
  element.append(...children);
  return element;
}

function closeLayer(button) {
  button.setAttribute("aria-expanded", "false");
  button.closest("tr").nextElementSibling.remove();
}

function sortBy(heading) {
  const table = heading.closest("table");
  const sign = heading.getAttribute("aria-sort") === "ascending" ? -1 : 1;
  table.querySelectorAll("[aria-expanded=true]").forEach(closeLayer);
  table.querySelectorAll("[aria-sort]").forEach((other) => other.removeAttribute("aria-sort"));
  heading.setAttribute("aria-sort", sign > 0 ? "ascending" : "descending");
  const rows = [...table.tBodies[0].rows].map((row) => [Number(row.cells[heading.cellIndex].dataset.v), row]);
  // Empty cells go last either way.
  rows.sort(([a], [b]) => isNaN(a) - isNaN(b) || sign * (a - b) || 0);
  table.tBodies[0].append(...rows.map(([, row]) => row));
}

// Draws a square for each neuron. `choice` is the position of the criterion that colours them, or -1 for activity.
// The letters in `layer.states` and `layer.shares` are explained in layer_table.py.
function neuronView(data, layer, choice) {
  const states = { a: ["", "active"], m: ["m", data.reference ? "missed by this suite" : "not active"], n: ["never", "never active"] };
  const share = (marks, neuron) => (marks.charCodeAt(neuron) - 97) / 20;
  const grid = createElement("div", { className: "grid" });
  const key = createElement("p", { className: "key" });
  const readout = createElement("p", { className: "muted" }, "Point at a neuron, or tap it.");
  [...layer.states].forEach((state, neuron) => {
    const mark = createElement("i", { className: choice < 0 ? states[state][0] : "" });
    if (choice >= 0) mark.style.setProperty("--v", share(layer.shares[choice], neuron) || 0);
    mark.dataset.neuron = neuron;
    grid.append(mark);
  });
  grid.onpointerover = ({ target }) => {
    const neuron = target.dataset.neuron;
    if (neuron === undefined) return;
    const values = data.criteria.flatMap((label, criterion) => layer.shares[criterion] ? `${label} ${Math.round(100 * share(layer.shares[criterion], neuron))}%` : []);
    readout.textContent = `Neuron ${neuron}: ${[states[layer.states[neuron]][1], ...values].join(", ")} (in steps of 5%)`;
  };
  const lists = [];
  for (const [letter, [className, words]] of choice < 0 ? Object.entries(states) : []) {
    const members = [...layer.states].flatMap((state, neuron) => (state === letter ? neuron : []));
    if (members.length) key.append(createElement("span", {}, createElement("i", { className }), `${words} (${members.length})`));
    if (members.length && letter !== "a") {
      const more = members.length > 40 ? ` and ${members.length - 40} more` : "";
      lists.push(createElement("p", {}, `${words[0].toUpperCase()}${words.slice(1)}: ${members.slice(0, 40).join(", ")}${more}`));
    }
  }
  if (choice >= 0) key.append("The stronger the blue, the more of the neuron is covered.");
  if (layer.states.length < layer.count) lists.push(createElement("p", {}, `The first ${layer.states.length} of ${layer.count} neurons.`));
  return [grid, key, ...lists, readout];
}

function openLayer(button) {
  const data = JSON.parse(document.getElementById("neurons").textContent);
  const layer = data.layers[button.dataset.layer];
  const row = button.closest("tr");
  const view = createElement("div", {});
  const select = createElement("select", {}, ...["activity", ...data.criteria].map((label) => createElement("option", {}, label)));
  select.onchange = () => view.replaceChildren(...neuronView(data, layer, select.selectedIndex - 1));
  select.onchange();
  const panel = createElement("div", { className: "panel" }, createElement("label", {}, "Colour by", select), view);
  row.after(createElement("tr", { className: "neurons" }, createElement("td", { colSpan: row.cells.length }, panel)));
  button.setAttribute("aria-expanded", "true");
}

// Unpacks a list that diagnosis_tables.py put into the page. Fetching a data: address would break the page's policy.
async function saveCsv(name) {
  const packed = atob(document.getElementById(`csv-${name}`).textContent);
  const bytes = Uint8Array.from(packed, (character) => character.charCodeAt(0));
  const stream = new Blob([bytes]).stream().pipeThrough(new DecompressionStream("gzip"));
  const file = await new Response(stream, { headers: { "Content-Type": "text/csv" } }).blob();
  createElement("a", { href: URL.createObjectURL(file), download: `${name}.csv` }).click();
}

document.addEventListener("click", (event) => {
  // Inside a notebook's frame, following a link would load the notebook itself.
  const link = event.target.closest("a[href^='#']");
  if (link && window.top !== window) {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  }
  const saveButton = event.target.closest("[data-csv]");
  if (saveButton) saveCsv(saveButton.dataset.csv);
  const button = event.target.closest(".sortable th button");
  if (!button) return;
  if (button.dataset.layer === undefined) sortBy(button.parentElement);
  else if (button.getAttribute("aria-expanded") === "true") closeLayer(button);
  else openLayer(button);
});
