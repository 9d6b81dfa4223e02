// A page that lists latents or neurons beside a panel: its addresses, its search and its keys. The list is one stop for
// the Tab key, and the arrow keys move within it. An address is such as "#latent=12" or "#neuron=10.892".

const tableBody = byId("rows").querySelector("tbody");
const entries = data.entries.map((entry, index) => {
  const row = tableBody.rows[index];
  const match = row.lastChild.appendChild(make("small", { class: "match" }));
  return { ...entry, row, link: row.querySelector("a"), match };
});
const entryOfRow = new Map(entries.map(entry => [entry.row, entry]));
const shownEntries = () => [...tableBody.rows].filter(row => !row.hidden).map(row => entryOfRow.get(row));
const addressedKey = () => new URLSearchParams(location.hash.slice(1)).get(data.noun);
const chosenEntry = () => entries.find(entry => entry.key === addressedKey());

// ---- Choosing

function makeTabStop(stop) {
  for (const entry of entries) entry.link.tabIndex = entry === stop ? 0 : -1;
}

function focusEntry(entry, options) {
  makeTabStop(entry);
  entry.link.focus(options);
}

/** Shows what the address names. If it names nothing, the panel is the first entry's. */
function followAddress() {
  const chosen = chosenEntry();
  const shown = chosen ?? entries[0];
  const isUnlisted = !chosen && addressedKey() !== null;
  byId("warning").textContent = isUnlisted ? `This page doesn't list ${data.noun} ${addressedKey()}.` : "";
  if (!shown) return;
  for (const entry of entries) entry.link.setAttribute("aria-current", entry === shown);
  makeTabStop(shown.row.hidden ? shownEntries()[0] : shown);
  fillPanel(`${data.noun} ${shown.key}`, chosen ? closePanel : null,
    shown.facts.map(fact => make("p", {}, unbroken(fact))),
    shown.sections.map(drawSection));
}

/** Changes the choice by way of the address, so that it can be linked to, and so that Back and a reload work. */
function go(entry) {
  if (entry !== chosenEntry()) history.pushState(null, "", entry ? entry.link.hash : "#");
  followAddress();
}

/** Opens an entry. Where the panel is beside the list, the focus stays where it can go on to the next one. */
function choose(entry, focusBeside = entry.link) {
  go(entry);
  goToPanel();
  if (isPanelBeside()) focusBeside.focus({ preventScroll: true });
}

function returnToList(entry) {
  if (entry.row.hidden) byId("search").focus();
  else focusEntry(entry);
}

function closePanel() {
  const chosen = chosenEntry();
  go(undefined);
  returnToList(chosen);
}

function onKeyInList(event) {
  const shown = shownEntries();
  const index = shown.findIndex(entry => entry.link === event.target);
  if (index < 0 || hasModifier(event)) return;
  const next = { ArrowDown: index + 1, ArrowUp: index - 1, Home: 0, End: shown.length - 1 }[event.key];
  if (event.key === " ") choose(shown[index]);
  else if (next === undefined) return;
  else if (next < 0) byId("search").focus();
  else focusEntry(shown[next] ?? shown[index]);
  event.preventDefault();
}

// ---- The search

/** Case and the spaces around a token don't count, unless it is nothing but spaces. */
const normalised = text => (text.trim() || text).toLowerCase();
const unquoted = text => text.replace(/^\s*(['"])(.*)\1\s*$/s, "$2");

/**
 * Returns how well an entry matches, from 0, and the term that does. Its own number comes first, then a whole token,
 * then a part of one. A token matches as it is, and as the page spells it, with or without the quotes.
 */
function bestMatch({ key, terms }, query) {
  const wanted = [query, unquoted(query)].map(normalised);
  if (wanted.includes(key)) return { score: 4 };
  const matches = terms.map(([text, spelling, weight, role]) => {
    const forms = [text, unquoted(spelling)].map(normalised);
    const isWhole = forms.some(form => wanted.includes(form));
    const isPart = forms.some(form => wanted.some(part => part && form.includes(part)));
    return { score: isWhole ? 2 + weight : isPart ? 0.1 + weight : 0, reason: `${data.roles[role]} ${spelling}` };
  });
  return cheapest([{ score: key.startsWith(wanted[0]) ? 0.05 : 0 }, ...matches], match => -match.score);
}

function search() {
  const query = byId("search").value;
  const matches = entries.map(entry => ({ entry, ...(query ? bestMatch(entry, query) : { score: 1 }) }));
  for (const { entry, score, reason } of matches.sort((a, b) => b.score - a.score)) {
    entry.row.hidden = !score;
    entry.match.textContent = unbroken(reason ?? "");
    tableBody.append(entry.row);
  }
  const shown = shownEntries();
  byId("count").textContent = query ? `${shown.length} of the ${entries.length} ${data.noun}s here match.` : "";
  byId("rows").scrollTop = 0;
  makeTabStop(shown[0]);
}

function onKeyInSearch(event) {
  const [best] = shownEntries();
  if (best && event.key === "Enter") choose(best);
  else if (best && event.key === "ArrowDown") focusEntry(best);
  else return;
  event.preventDefault();
}

// ---- The start

for (const entry of entries) entry.row.onclick = onPlainClick(() => choose(entry));
byId("rows").onkeydown = onKeyInList;
byId("search").oninput = search;
byId("search").onkeydown = onKeyInSearch;
addEventListener("keydown", event => {
  if (event.key === "Escape" && chosenEntry() && event.target !== byId("search")) closePanel();
});
addEventListener("popstate", () => {
  const left = entries.find(entry => entry.link.getAttribute("aria-current") === "true");
  followAddress();
  if (isPanelBeside()) return;
  if (chosenEntry()) goToPanel();
  else if (left) returnToList(left);
});

for (const line of document.querySelectorAll("h1, h2, .finding")) line.textContent = unbroken(line.textContent);
followAddress();
if (chosenEntry()) {
  chosenEntry().row.scrollIntoView({ block: "nearest" });
  goToPanel();
}
