// What the mouse and the keyboard do, and the page's start. Any change of the view draws everything again.
// The drawing is one stop for the Tab key, and the arrow keys move within it.

const SMALLEST_SCALE = 0.82; // A drawing that would need to shrink further scrolls, so that it can still be read.

/** The window's size when its width last changed. A phone's height changes as it scrolls, which must move nothing. */
const viewport = { width: innerWidth, height: innerHeight };

const drawnBoxes = () => [...byId("drawing").querySelectorAll("[data-node]")];
const drawnBox = id => byId("drawing").querySelector(`[data-node="${id}"]`);
const idOf = element => Number(element.dataset.node);

function centreOf(element) {
  const { left, top, width, height } = element.getBoundingClientRect();
  return { x: left + width / 2, y: top + height / 2 };
}

/** Makes a box the drawing's stop for the Tab key. */
function makeTabStop(box) {
  for (const other of drawnBoxes()) other.setAttribute("tabindex", other === box ? 0 : -1);
}

function focusBox(box, options) {
  makeTabStop(box);
  box.focus(options);
}

/** Draws the present view. A box that had the focus keeps it. */
function draw() {
  const frame = byId("drawing");
  const focused = frame.contains(document.activeElement) ? idOf(document.activeElement) : null;
  const pageWidth = frame.offsetWidth - 2; // Within the border, and the same with and without a scroll bar.
  const roomBelow = viewport.height - (frame.getBoundingClientRect().top + scrollY) - 10;
  const drawing = view.drawing === "groups" ? groupDrawing(pageWidth, roomBelow) : nodeDrawing(pageWidth);
  const scale = clamp(pageWidth / drawing.width, SMALLEST_SCALE, 1) * view.zoom;
  const attributes = {
    viewBox: `0 0 ${drawing.width} ${drawing.height}`,
    width: Math.floor(drawing.width * scale),
    "font-size": STYLES.unit.size,
    "font-family": FONT,
  };
  frame.classList.toggle("zoomed", view.zoom > 1);
  frame.replaceChildren(make("svg", attributes, drawing.elements));
  makeTabStop(drawnBox(view.chosen) ?? drawnBox(OUTPUT));
  if (focused !== null) focusBox(drawnBox(focused) ?? drawnBox(OUTPUT), { preventScroll: true });
  byId("count").textContent = `${shownNodes().length - 1} of ${OUTPUT} nodes`;
  drawReadersGroups();
}

// ---- Choosing

/** Shows what the address names. */
function followAddress() {
  readAddress();
  document.body.dataset.drawing = view.drawing;
  for (const tab of document.querySelectorAll("[data-view]")) {
    tab.setAttribute("aria-pressed", tab.dataset.view === view.drawing);
  }
  draw();
  drawPanel();
}

/** Changes the view by way of the address, so that it can be linked to, and so that Back and a reload work. */
function go(change) {
  const address = addressOf({ ...view, ...change });
  if (address !== addressOf(view)) history.pushState(null, "", address);
  followAddress();
}

function chooseByLink(id) {
  go({ chosen: id });
  goToPanel();
}

function chooseInDrawing(id) {
  go({ chosen: id });
  goToPanel();
  if (isPanelBeside()) focusBox(drawnBox(id), { preventScroll: true });
}

/** Chooses nothing, and returns the focus to what was chosen, or to the group that it has closed into. */
function closePanel() {
  const { chosen } = view;
  go({ chosen: null });
  focusBox(drawnBox(chosen) ?? drawnBox(groupOf(chosen)) ?? drawnBox(OUTPUT));
}

/** Moves the focus to the nearest box in a direction. One that is off to the side counts as further. */
function moveFocus(box, [dx, dy]) {
  const from = centreOf(box);
  const offsets = drawnBoxes().map(other => {
    const { x, y } = centreOf(other);
    const ahead = (x - from.x) * dx + (y - from.y) * dy;
    return { other, ahead, aside: Math.abs(dx ? y - from.y : x - from.x) };
  });
  const asideWeight = dx ? 20 : 0.05; // Left and right keep to a row, and up and down visit every row.
  const nearest = cheapest(offsets.filter(({ ahead }) => ahead > 1), ({ ahead, aside }) => ahead + asideWeight * aside);
  if (nearest) focusBox(nearest.other);
}

function onKeyInDrawing(event) {
  const box = event.target.closest("[data-node]");
  if (!box || hasModifier(event)) return;
  if (event.key in ARROWS) moveFocus(box, ARROWS[event.key]);
  else if (event.key === "Enter" || event.key === " ") chooseInDrawing(idOf(box));
  else return;
  event.preventDefault();
}

// ---- Zooming and saving

/** Returns the middle of the part of the drawing's frame that is on the screen. */
function middleOfFrame() {
  const { left, right, top, bottom } = byId("drawing").getBoundingClientRect();
  return { x: (left + right) / 2, y: (Math.max(top, 0) + Math.min(bottom, innerHeight)) / 2 };
}

/** Zooms on the chosen box, or else on the one nearest the middle, so that the view never lands on an empty area. */
function setZoom(zoom) {
  const before = middleOfFrame();
  const distance = box => Math.hypot(centreOf(box).x - before.x, centreOf(box).y - before.y);
  const id = idOf(drawnBox(view.chosen) ?? cheapest(drawnBoxes(), distance));
  view.zoom = clamp(zoom, 0.1, 8);
  draw();
  const middle = middleOfFrame();
  const centre = centreOf(drawnBox(id));
  byId("drawing").scrollBy(centre.x - middle.x, centre.y - middle.y);
  drawnBox(id).scrollIntoView({ block: "nearest", inline: "nearest" });
}

function fitToWidth() {
  const frame = byId("drawing");
  setZoom(Math.min(1, (view.zoom * (frame.offsetWidth - 2)) / frame.firstChild.getAttribute("width")));
}

function download(name, type, text) {
  make("a", { href: URL.createObjectURL(new Blob([text], { type })), download: name }).click();
}

function saveWithNotes() {
  pristine.querySelector("#notes").textContent = JSON.stringify(notes).replaceAll("<", "\\u003c");
  download("graph-with-notes.html", "text/html", `<!doctype html>\n${pristine.outerHTML}`);
}

// ---- The start

byId("zoom-in").onclick = () => setZoom(view.zoom * 1.5);
byId("zoom-out").onclick = () => setZoom(view.zoom / 1.5);
byId("fit").onclick = fitToWidth;
byId("threshold").oninput = event => {
  view.threshold = event.target.value / 100;
  draw();
};
byId("save-svg").onclick = () => {
  download("graph.svg", "image/svg+xml", new XMLSerializer().serializeToString(byId("drawing").firstChild));
};
byId("save-notes").onclick = saveWithNotes;
for (const tab of document.querySelectorAll("[data-view]")) tab.onclick = () => go({ drawing: tab.dataset.view });
byId("drawing").onkeydown = onKeyInDrawing;
addEventListener("keydown", event => {
  if (event.key === "Escape" && view.chosen !== null) closePanel();
});
addEventListener("popstate", followAddress);
addEventListener("resize", () => {
  if (innerWidth === viewport.width) return;
  Object.assign(viewport, { width: innerWidth, height: innerHeight });
  draw();
});

for (const finding of document.querySelectorAll(".finding")) finding.textContent = unbroken(finding.textContent);
if (byId("prompt")) drawPrompt(byId("prompt"));
if (data.curve) drawCurve(data.curve);
if (data.klCurve) drawCurve(data.klCurve);
if (data.map) drawMap(data.map);
followAddress();
if (view.chosen !== null) goToPanel();
