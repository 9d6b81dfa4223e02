// The list of latents, and its search. What is searched is what each latent's panel highlights.
const list = document.querySelector(".latents nav div");
const main = document.querySelector(".latents main");
const normalised = text => text.trim().toLowerCase();

// Returns each highlighted token's share of the panel's summed values. Whole examples have no values of their own.
function sharesIn(panel) {
  const spans = [...panel.querySelectorAll("span[title]")];
  const values = spans.map(span => Math.abs(Number(span.title)));
  const total = values.reduce((sum, value) => sum + value, 0);
  const shares = new Map();
  spans.forEach((span, index) => {
    const token = normalised(span.textContent);
    const share = total ? values[index] / total : 1 / spans.length;
    if (share) shares.set(token, (shares.get(token) ?? 0) + share);
  });
  return shares;
}

const latents = [...list.querySelectorAll("button")].map((button, index) => {
  const panel = main.children[index];
  return { button, panel, number: button.dataset.latent, shares: sharesIn(panel) };
});

// The latent's own number comes first, then the whole token, then a part of one. Zero is no match.
function matchScore({ number, shares }, wanted) {
  if (!wanted || number === wanted) return 3;
  if (shares.has(wanted)) return 1.5 + shares.get(wanted);
  const parts = [...shares].filter(([token]) => token.includes(wanted));
  return parts.reduce((sum, [, share]) => sum + share, number.startsWith(wanted) ? 0.01 : 0);
}

function choose(chosen) {
  for (const latent of latents) {
    latent.panel.hidden = latent !== chosen;
    latent.button.classList.toggle("chosen", latent === chosen);
  }
}

for (const latent of latents) {
  latent.button.addEventListener("click", () => {
    choose(latent);
    main.scrollIntoView();
  });
}
document.querySelector(".latents input").addEventListener("input", event => {
  const ranked = latents.map(latent => [matchScore(latent, normalised(event.target.value)), latent]).sort(([a], [b]) => b - a);
  for (const [score, { button }] of ranked) {
    button.hidden = !score;
    list.append(button);
  }
  const [score, best] = ranked[0] ?? [];
  list.querySelector(".none").hidden = Boolean(score);
  list.scrollTop = 0;
  choose(score ? best : null);
});
choose(latents[0]);
