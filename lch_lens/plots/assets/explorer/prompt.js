// The prompt of a graph, shaded by what swapping each of its parts did.

const WORDS_BESIDE_FOLD = 5;
const FEWEST_FOLDED_WORDS = 10;

/** Returns the attributes by which a part of the prompt opens its node. */
const opensNode = node => ({ "data-word": node, onclick: () => chooseInDrawing(node) });

const isSwapped = ({ node }) => items[node]?.figure !== undefined;
const textOf = words => withLineBreaksShown(words.map(word => word.text).join(""));

function shadedWord(word) {
  const item = items[word.node];
  const attributes = { ...opensNode(word.node), title: item.facts[0], style: `background: ${shadeOf(item)}` };
  return make("span", attributes, textOf([word]));
}

/** Returns a run of words that weren't swapped. The middle of a long one is folded away, until it is asked for. */
function unswappedWords(words) {
  const span = make("span", { class: "unswapped", title: "Not swapped", tabindex: -1 }, textOf(words));
  const nFolded = words.length - 2 * WORDS_BESIDE_FOLD;
  if (nFolded < FEWEST_FOLDED_WORDS) return span;
  const onclick = () => {
    span.textContent = textOf(words);
    span.focus();
  };
  const unfold = make("button", { class: "link", onclick }, `[${nFolded} tokens]`);
  span.replaceChildren(textOf(words.slice(0, WORDS_BESIDE_FOLD)), " ", unfold, textOf(words.slice(-WORDS_BESIDE_FOLD)));
  return span;
}

function shadedWords() {
  if (!data.words.some(isSwapped)) return [textOf(data.words)];
  const runs = [];
  for (const word of data.words) {
    const continuesRun = runs.length && !isSwapped(word) && !isSwapped(runs.at(-1)[0]);
    if (continuesRun) runs.at(-1).push(word);
    else runs.push([word]);
  }
  return runs.map(run => (isSwapped(run[0]) ? shadedWord(run[0]) : unswappedWords(run)));
}

/** Returns an SVG path that covers some patches. */
const areaOf = patches => patches.map(placeOfPatch).map(({ x, y }) => `M${x} ${y}h1v1h-1z`).join("");

/** Returns an SVG path along those sides of a region's patches that face no other patch of it. */
function outlineOf(patches) {
  const places = patches.map(placeOfPatch);
  const isOutside = (x, y) => !places.some(place => place.x === x && place.y === y);
  return places.flatMap(({ x, y }) => [
    isOutside(x, y - 1) ? `M${x} ${y}h1` : "",
    isOutside(x, y + 1) ? `M${x} ${y + 1}h1` : "",
    isOutside(x - 1, y) ? `M${x} ${y}v1` : "",
    isOutside(x + 1, y) ? `M${x + 1} ${y}v1` : "",
  ]).join("");
}

/** Returns where a region's figure goes: at the patch with the most of the region around it, above all sideways. */
function middleOf(patches) {
  const places = patches.map(placeOfPatch);
  const nearness = (a, b) => Math.exp(-(((a.x - b.x) / 2) ** 2) - (a.y - b.y) ** 2);
  const { x, y } = cheapest(places, place => -sum(places.map(other => nearness(place, other))));
  return { x: clamp(x + 0.5, data.grid[1] / 9, (8 * data.grid[1]) / 9), y: y + 0.5 };
}

/** Returns the photo twice: as it is, with its regions outlined, and with each region shaded and given its figure. */
function shadedRegions() {
  const { picture } = data.examples[data.shown];
  const fontSize = data.grid[1] / 13;
  const outlines = colour => data.words.map(({ patches }) =>
    make("path", { d: outlineOf(patches), fill: "none", stroke: colour, "stroke-width": fontSize / 12 }));
  const regions = data.words.map(({ node, patches }) => {
    const item = items[node];
    const fill = isShaded(item) ? tint(TONES[item.tone], 0.1 + 0.65 * item.size) : "transparent";
    const tooltip = make("title", {}, `${item.name}\n${item.facts[0]}`);
    return make("path", { ...opensNode(node), d: areaOf(patches), fill }, tooltip);
  });
  const halo = { stroke: "white", "stroke-width": fontSize / 4, "paint-order": "stroke" };
  const figures = data.words.map(({ node, patches }) => make("text",
    { ...middleOf(patches), ...halo, "text-anchor": "middle", "dominant-baseline": "central", "font-size": fontSize },
    items[node].figure ?? ""));
  return [pictureUnder(picture, outlines("white"), null), pictureUnder(picture, [regions, outlines(SLATE), figures])];
}

/** Returns a small square picture with all but one region veiled, for that region's box. */
function regionThumbnail(patches, place) {
  const others = [...Array(data.grid[0] * data.grid[1]).keys()].filter(patch => !patches.includes(patch));
  const veil = make("path", { d: areaOf(others), fill: "white", opacity: 0.85 });
  const thumbnail = pictureUnder(data.examples[data.shown].picture, veil, null);
  for (const [name, value] of Object.entries(place)) thumbnail.setAttribute(name, value);
  return thumbnail;
}

/** Draws the prompt. A long one scrolls, and starts at the word that matters most. */
function drawPrompt(element) {
  if (data.grid) {
    const { picture } = data.examples[data.shown];
    element.append(...(data.words.length ? shadedRegions() : [make("img", { src: picture, alt: "the input" })]));
    return;
  }
  element.append(...shadedWords());
  const heaviest = cheapest([...element.querySelectorAll("[data-word]")], span => -items[span.dataset.word].size);
  if (heaviest) element.scrollTop = heaviest.offsetTop - (element.clientHeight - heaviest.offsetHeight) / 2;
}
