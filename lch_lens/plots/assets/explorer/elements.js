// The page's data, and helpers for making elements and measuring text. A page joins the scripts that it needs into
// one, in `scripted_page.py`. Users' text reaches the page only as text nodes and attributes, so it is never markup.

const HELPS = "#2b6cb0";
const HINDERS = "#dd6b20";
const ACTIVITY = "#6b21c8";
const INK = "#1a202c";
const SLATE = "#4a5568";
const GREY = "#718096";
const PALE = "#a0aec0";
const GRID_LINE = "#e2e8f0";
const FONT = "system-ui, sans-serif";
/** The colour of each `tone` that a box or an edge can have. */
const TONES = { helps: HELPS, hinders: HINDERS, neutral: GREY, unknown: PALE };

const byId = id => document.getElementById(id);
const data = JSON.parse(byId("data").textContent);
const sum = values => values.reduce((total, value) => total + value, 0);
const mean = values => sum(values) / values.length;
const clamp = (value, least, most) => Math.max(least, Math.min(most, value));
const withLineBreaksShown = text => text.replaceAll("\n", "\\n").replaceAll("\r", "\\r");
/** Returns a sentence in which no line can end at the space that a quoted token starts with. */
const unbroken = sentence => sentence.replace(/(?<=(?:^|[ (“])['"]) /g, "\u00a0");

/** Returns a new HTML or SVG element. An attribute "onX" is a listener. Null attributes and children are left out. */
function make(tag, attributes = {}, ...children) {
  const isSvg = /^(svg|g|rect|path|text|title|image|circle)$/.test(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (value !== null) element.setAttribute(name, value);
  }
  element.append(...children.flat(Infinity).filter(child => child !== null));
  return element;
}

/** Returns a "#rrggbb" colour with an opacity from 0 to 1. */
function tint(colour, opacity) {
  return colour + Math.round(255 * clamp(opacity, 0, 1)).toString(16).padStart(2, "0");
}

/** Returns a "#rrggbb" colour as it looks over white at an opacity. Editors of a saved SVG can all read that. */
function overWhite(colour, opacity) {
  const mixed = channel => Math.round(255 + opacity * (parseInt(channel, 16) - 255)).toString(16).padStart(2, "0");
  return colour.replace(/\w\w/g, mixed);
}

/** Returns a Map from each key to the list of the items that have it. */
function grouped(items, keyOf) {
  const groups = new Map();
  for (const item of items) {
    const key = keyOf(item);
    if (!groups.has(key)) groups.set(key, []);
    groups.get(key).push(item);
  }
  return groups;
}

/** Returns the candidate with the lowest cost, or undefined if there are none. */
function cheapest(candidates, costOf) {
  return candidates.reduce((best, candidate) => (costOf(candidate) < costOf(best) ? candidate : best), candidates[0]);
}

const ruler = document.createElement("canvas").getContext("2d");

/** Returns how wide a text is drawn, in a style that has a font's `size` and may be `bold`. */
function textWidth(text, { size, bold }) {
  ruler.font = `${bold ? "bold " : ""}${size}px ${FONT}`;
  return ruler.measureText(text).width;
}

/** Breaks a text into lines no wider than `width`. Nothing is left out: a word that is too long is split. */
function wrapped(text, style, width) {
  const fits = line => textWidth(line.trimEnd(), style) <= width;
  const words = unbroken(withLineBreaksShown(text)).split(/(?<=[^ ] )/);
  const lines = [""];
  for (const piece of words.flatMap(word => (fits(word) ? [word] : [...word]))) {
    if (fits(lines.at(-1) + piece)) lines[lines.length - 1] += piece;
    else lines.push(piece);
  }
  return lines.map(line => line.trimEnd().replaceAll("\u00a0", " "));
}
