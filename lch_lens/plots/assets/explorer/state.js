// The items of a graph or a circuit, which `explorer_page.py` writes, and what the reader has done to them.

/** The page before anything is drawn. "Save with notes" writes a copy of it. */
const pristine = document.documentElement.cloneNode(true);
/** All that can be chosen: the nodes, the output, and then the groups. An id is an index into this. */
const items = [...data.nodes, ...data.groups];
const OUTPUT = data.nodes.length - 1;
const isGroup = id => id > OUTPUT;
const groupIds = [...items.keys()].filter(isGroup);
/** The edges of the routes that the finding names, each from its start to the output. */
const ROUTE = data.groupEdges.filter(edge => edge.onRoute);
const groupOf = id => groupIds.find(group => items[group].members.includes(id));

/**
 * Which drawing is shown ("groups" or "nodes"), the chosen item's id, the zoom, and the share of the largest figure
 * below which nodes are hidden. The first two are in the address.
 */
const view = { drawing: "nodes", chosen: null, zoom: 1, threshold: 0 };

// ---- The address, such as "#node=3", "#group=name+movers" or "#view=nodes&node=3"

function addressOf({ drawing, chosen }) {
  const fields = new URLSearchParams();
  if (drawing !== data.firstDrawing) fields.set("view", drawing);
  if (isGroup(chosen)) fields.set("group", items[chosen].name);
  else if (chosen !== null) fields.set("node", chosen);
  return `#${fields}`;
}

/** Sets the view from the address. Whatever names nothing on this page is ignored. */
function readAddress() {
  const fields = new URLSearchParams(location.hash.slice(1));
  const node = [...data.nodes.keys()].find(id => String(id) === fields.get("node"));
  const group = groupIds.find(id => items[id].name === fields.get("group"));
  const drawings = groupIds.length ? ["groups", "nodes"] : [];
  view.drawing = drawings.find(name => name === fields.get("view")) ?? data.firstDrawing;
  view.chosen = node ?? group ?? null;
}

// ---- The reader's notes. The browser keeps them over a reload, for this page's data alone.

const savedNotes = byId("notes").textContent;
const STORAGE_KEY = `lch-lens ${byId("data").dataset.digest} ${savedNotes}`;

function storedNotes() {
  try {
    return localStorage.getItem(STORAGE_KEY);
  } catch {
    return null; // Some browsers and frames deny a page any storage.
  }
}

/** The reader's own `label` and `group` for some items, by id. */
const notes = JSON.parse(storedNotes() ?? savedNotes);

function setNote(id, field, text) {
  notes[id] = { ...notes[id], [field]: text };
  try {
    localStorage.setItem(STORAGE_KEY, JSON.stringify(notes));
  } catch {
    byId("warning").textContent = 'This browser won\'t keep your notes over a reload. Use "Save with notes".';
  }
}

const nameOf = id => items[id].name + (notes[id]?.label ? `: ${notes[id].label}` : "");

/** Returns the largest edges that have an item as their "source" or their "target". The output lists more. */
function edgesAt(id, end) {
  const isOfGroups = isGroup(id) || (id === OUTPUT && view.drawing === "groups");
  if (isOfGroups) return data.groupEdges.filter(edge => edge[end] === id);
  const count = id === OUTPUT ? data.edgesInOutputPanel : data.edgesInPanel;
  return data.edges.filter(edge => edge[end] === id).slice(0, count);
}
