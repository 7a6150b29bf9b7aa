"use strict";

function make(tag, properties, ...children) {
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

function neuronView(data, layer, choice) {
  const states = { a: ["", "active"], m: ["m", data.reference ? "missed by this suite" : "not active"], n: ["never", "never active"] };
  const share = (marks, at) => (marks.charCodeAt(at) - 97) / 20;
  const grid = make("div", { className: "grid" });
  const key = make("p", { className: "key" });
  const readout = make("p", { className: "muted" }, "Point at a neuron, or tap it.");
  [...layer.states].forEach((state, at) => {
    const mark = make("i", { className: choice < 0 ? states[state][0] : "" });
    if (choice >= 0) mark.style.setProperty("--v", share(layer.shares[choice], at) || 0);
    mark.dataset.at = at;
    grid.append(mark);
  });
  grid.onpointerover = ({ target }) => {
    const at = target.dataset.at;
    if (at === undefined) return;
    const values = data.criteria.flatMap((label, c) => layer.shares[c] ? `${label} ${Math.round(100 * share(layer.shares[c], at))}%` : []);
    readout.textContent = `Neuron ${at}: ${[states[layer.states[at]][1], ...values].join(", ")} (in steps of 5%)`;
  };
  const lists = [];
  for (const [letter, [className, words]] of choice < 0 ? Object.entries(states) : []) {
    const members = [...layer.states].flatMap((state, at) => (state === letter ? at : []));
    if (members.length) key.append(make("span", {}, make("i", { className }), `${words} (${members.length})`));
    if (members.length && letter !== "a") {
      const more = members.length > 40 ? ` and ${members.length - 40} more` : "";
      lists.push(make("p", {}, `${words[0].toUpperCase()}${words.slice(1)}: ${members.slice(0, 40).join(", ")}${more}`));
    }
  }
  if (choice >= 0) key.append("The stronger the blue, the more of the neuron is covered.");
  if (layer.states.length < layer.count) lists.push(make("p", {}, `The first ${layer.states.length} of ${layer.count} neurons.`));
  return [grid, key, ...lists, readout];
}

function openLayer(button) {
  const data = JSON.parse(document.getElementById("neurons").textContent);
  const layer = data.layers[button.dataset.layer];
  const row = button.closest("tr");
  const view = make("div", {});
  const select = make("select", {}, ...["activity", ...data.criteria].map((label) => make("option", {}, label)));
  select.onchange = () => view.replaceChildren(...neuronView(data, layer, select.selectedIndex - 1));
  select.onchange();
  const panel = make("div", { className: "panel" }, make("label", {}, "Colour by", select), view);
  row.after(make("tr", { className: "neurons" }, make("td", { colSpan: row.cells.length }, panel)));
  button.setAttribute("aria-expanded", "true");
}

document.addEventListener("click", (event) => {
  // Inside a notebook's frame, following a link would load the notebook itself.
  const link = event.target.closest("nav a");
  if (link && window.top !== window) {
    event.preventDefault();
    document.querySelector(link.getAttribute("href")).scrollIntoView();
  }
  const button = event.target.closest(".sortable th button");
  if (!button) return;
  if (button.dataset.layer === undefined) sortBy(button.parentElement);
  else if (button.getAttribute("aria-expanded") === "true") closeLayer(button);
  else openLayer(button);
});
