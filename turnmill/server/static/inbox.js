// Deciding without leaving the page: a call is marked where it stands, and nothing moves.
import { refresh } from "./live.js";

const cards = [...document.querySelectorAll(".held")];
const said = document.getElementById("said");
let fading;
// A button loses the focus when its call is decided, and the reader must not lose their place.
let place = -1;

function say({ text, tone }) {
  Object.assign(said, { textContent: text, className: `callout ${tone}`, hidden: false });
  clearTimeout(fading);
  if (tone === "good") fading = setTimeout(() => (said.hidden = true), 8000);
}

async function decide(card, button) {
  // Its field is not disabled meanwhile, or a reason that is typed would be taken for shortcuts.
  if (card.ariaBusy || card.querySelector(".fate").hasChildNodes()) return;
  const body = new URLSearchParams(new FormData(card, button));
  card.focus({ preventScroll: true });
  card.ariaBusy = "true";
  try {
    const headers = { Accept: "application/json" };
    const answer = await (await fetch(card.action, { method: "POST", body, headers })).json();
    say(answer.error ? { text: answer.error, tone: "bad" } : answer);
    if (!answer.error) await refresh();
  } catch {
    say({ text: "The server did not answer, so this may not be decided. Try again.", tone: "bad" });
  }
  card.ariaBusy = null;
}

function move(from, by) {
  const onward = by > 0 ? cards.slice(from + 1) : cards.slice(0, Math.max(from, 0)).reverse();
  const next = onward.find((card) => !card.querySelector(".fate").hasChildNodes());
  const target = next ?? (by > 0 ? document.querySelector("[rel=next]") : null);
  target?.focus({ preventScroll: true });
  target?.scrollIntoView({ block: "nearest" });
}

for (const card of cards) {
  card.addEventListener("focusin", () => (place = cards.indexOf(card)));
  card.addEventListener("submit", (event) => {
    event.preventDefault();
    decide(card, event.submitter);
  });
}

addEventListener("keydown", (event) => {
  const card = event.target.closest(".held");
  if (event.key === "Escape") card?.focus({ preventScroll: true });
  if (event.target.matches("input, select") || event.ctrlKey || event.metaKey || event.altKey) return;
  const key = event.key.toLowerCase();
  const at = event.target.matches("[rel=next]") ? cards.length : place;
  const press = (verdict) => event.repeat || card?.querySelector(`button[value=${verdict}]`)?.click();
  if (key === "j" || key === "k") move(at, key === "j" ? 1 : -1);
  else if (key === "a" && event.shiftKey === card?.matches(".risky")) press("approved");
  else if (key === "r") press("rejected");
  else if (key === "t") card?.elements.text?.focus();
  else return;
  event.preventDefault();
});
