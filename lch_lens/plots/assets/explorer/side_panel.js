// The side panel that every explorer has: its sections, and how the reader gets to it.

const PANEL_MARGIN = 8;
const ARROWS = { ArrowLeft: [-1, 0], ArrowRight: [1, 0], ArrowUp: [0, -1], ArrowDown: [0, 1] };

const hasModifier = event => event.altKey || event.ctrlKey || event.metaKey;
const isPanelBeside = () =>
  byId("panel").getBoundingClientRect().left >= document.querySelector("main").getBoundingClientRect().right;

/** Returns a link's listener. A click with a modifier key is left to the browser, which can open another tab. */
const onPlainClick = action => event => {
  if (hasModifier(event) || event.shiftKey) return;
  event.preventDefault();
  action();
};

function drawQuote([value, before, token, after]) {
  return make("p", {},
    make("small", {}, `${value} `),
    withLineBreaksShown(before),
    make("mark", {}, withLineBreaksShown(token)),
    withLineBreaksShown(after));
}

function drawThumbnail({ example, caption }) {
  const picture = make("img", { src: data.examples[example].picture, alt: "" });
  return make("span", { class: "thumbnail" }, picture, make("small", {}, caption));
}

function drawTable([header, ...rows]) {
  const drawRow = (cells, tag) => make("tr", {}, cells.map(cell => make(tag, {}, cell)));
  return make("table", {}, drawRow(header, "th"), rows.map(row => drawRow(row, "td")));
}

/**
 * Returns a section of a panel. After any `text`, it holds tokens (`chips`), top examples (`quotes`), `thumbnails`,
 * a `table`, a `chart`, or `rows` that are shaded up to a `scale`.
 */
function drawSection({ title, text, chips = [], quotes = [], thumbnails = [], table, chart, rows, unsigned, scale }) {
  return [
    make("h4", {}, title),
    text ? make("p", { class: "note" }, text) : null,
    chips.map(chip => make("code", {}, chip)),
    quotes.map(drawQuote),
    thumbnails.map(drawThumbnail),
    table ? drawTable(table) : null,
    chart ? drawChart(chart) : null,
    rows ? shadedExamples(rows, unsigned ? ACTIVITY : null, scale) : null,
  ];
}

/** Replaces the panel. It has a Close button if there is an `onClose`. If it had the focus, it keeps it. */
function fillPanel(name, onClose, ...content) {
  const hadFocus = byId("panel").contains(document.activeElement);
  const heading = make("h3", { tabindex: -1 }, name);
  const close = onClose ? make("button", { class: "close", onclick: onClose }, "Close") : null;
  byId("panel").replaceChildren(make("div", {}, close, heading, content));
  byId("side").scrollTop = 0;
  if (hadFocus) heading.focus({ preventScroll: true });
}

/** Whether the last click led to the panel. That may scroll the page, and put something else under the pointer. */
let wentToPanel = false;

/** Brings the panel into view, and gives it the focus. On a narrow screen it is below the drawing or the list. */
function goToPanel() {
  const heading = byId("panel").querySelector("h3");
  const { top } = heading.getBoundingClientRect();
  if (isPanelBeside()) scrollBy(0, top - clamp(top, PANEL_MARGIN, innerHeight / 2));
  else byId("side").scrollIntoView();
  heading.focus({ preventScroll: true });
  wentToPanel = true;
}

/** Drops the second half of a double click whose first half chose something. */
function dropRepeatedClick(event) {
  if (event.detail < 2) wentToPanel = false;
  if (!wentToPanel) return;
  event.preventDefault();
  event.stopPropagation();
}

addEventListener("mousedown", dropRepeatedClick, true);
addEventListener("click", dropRepeatedClick, true);
history.scrollRestoration = "manual";
