// The panel beside the drawing, which says all that is known of the chosen item, and the list of the reader's groups.

function linkTo(id) {
  const onclick = onPlainClick(() => chooseByLink(id));
  return make("a", { href: addressOf({ ...view, chosen: id }), onclick }, nameOf(id));
}

/** Returns a titled list of links to items, each with a sentence under it. It is null if there are no entries. */
function drawList(title, entries, className) {
  const listed = entries.map(({ id, suffix = "", text }) =>
    make("li", {}, linkTo(id), suffix, make("small", {}, unbroken(text))));
  return listed.length ? [make("h4", {}, title), make("ul", { class: className }, listed)] : null;
}

/** Returns the edges that have an item at one `end`, each with a link to the item at the other. */
function drawEdgeList(title, id, end) {
  const entries = edgesAt(id, end).map(edge => ({
    id: end === "source" ? edge.target : edge.source,
    suffix: edge.via ? `, by ${end === "source" ? "its" : "the"} ${edge.via}` : "",
    text: edge.text,
  }));
  return drawList(title, entries, "edges");
}

/** Returns the groups on the main routes, each with its evidence and its figure. */
function drawRoute() {
  const asSentence = label => (label ? `${label[0].toUpperCase()}${label.slice(1)}. ` : "");
  const stops = new Set(ROUTE.map(edge => edge.source).filter(isGroup));
  const entries = [...stops].map(id => ({ id, text: asSentence(items[id].label) + items[id].facts[0] }));
  return drawList("On the routes drawn in black", entries, "route");
}

/** Returns a box in which the reader types an item's "label" or "group". The drawing follows each keystroke. */
function drawNoteField(id, field, title) {
  const oninput = event => {
    setNote(id, field, event.target.value);
    draw();
  };
  return make("label", {}, `${title} `, make("input", { value: notes[id]?.[field] ?? "", oninput }));
}

function drawNoteFields(id) {
  const groupField = isGroup(id) ? null : drawNoteField(id, "group", "Group");
  return [make("h4", {}, "Your notes"), drawNoteField(id, "label", "Label"), groupField];
}

/** Draws the chosen item's panel. With none chosen it is the output's, with the main route for its edges. */
function drawPanel() {
  const id = view.chosen ?? OUTPUT;
  const item = items[id];
  const group = groupOf(id);
  const members = (item.members ?? []).map(member => ({ id: member, text: items[member].facts[0] }));
  const isChosen = view.chosen !== null;
  fillPanel(nameOf(id), isChosen ? closePanel : null,
    item.label ? make("p", {}, make("em", {}, unbroken(item.label))) : null,
    item.facts.map(fact => make("p", {}, unbroken(fact))),
    group === undefined ? null : make("p", {}, "It is in the group ", linkTo(group), "."),
    item.sections.map(drawSection),
    drawList("Its nodes", members, "members"),
    isChosen ? [drawEdgeList("Reads from", id, "target"), drawEdgeList("Writes to", id, "source")] : null,
    !isChosen && view.drawing === "groups" ? drawRoute() : null,
    id === OUTPUT ? null : drawNoteFields(id));
}

/** Lists the reader's own groups. Effects don't add up, so each has no figure, but the Python that measures it. */
function drawReadersGroups() {
  const ids = Object.keys(notes).map(Number).filter(id => notes[id].group);
  const paragraphs = [...grouped(ids, id => notes[id].group)].map(([name, members]) => {
    const rows = members.flatMap(id => items[id].tableRows ?? [id]);
    const fields = { NAME: JSON.stringify(name), ROWS: `[${rows.join(", ")}]` };
    const python = data.measuringLine.replace(/NAME|ROWS/g, field => fields[field]);
    const links = members.map((id, index) => [index ? ", " : "", linkTo(id)]);
    return make("p", { class: "note" },
      make("strong", {}, name), ": ", links, ". To measure them removed together, run ", make("code", {}, python));
  });
  byId("groups").replaceChildren(...paragraphs);
}
