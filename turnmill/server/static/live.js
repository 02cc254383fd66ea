// Keeps a page current: fetch it again, and swap the parts marked data-live that have changed.
const EVERY_MS = 1500;
const AT_MOST_MS = 10000;
const parts = [...document.querySelectorAll("[data-live]")];
const served = new Map(parts.map((part) => [part, part.innerHTML]));

function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && part.contains(selection.anchorNode);
  return selected || part.querySelector("details[open], :focus-visible, :active");
}

// Returns whether there is more to follow.
async function refresh() {
  const response = await fetch(location.href, { redirect: "error" });
  if (!response.ok) throw new Error(response.statusText);
  const latest = new DOMParser().parseFromString(await response.text(), "text/html");
  let behind = false;
  for (const [part, html] of served) {
    const fresh = latest.getElementById(part.id);
    if (fresh.innerHTML === html) continue;
    if (inUse(part)) {
      behind = true;
      continue;
    }
    served.set(part, fresh.innerHTML);
    part.replaceChildren(...fresh.childNodes);
    if (!fresh.hasAttribute("data-live")) served.delete(part);
  }
  return behind || latest.querySelector("[data-follow]") !== null;
}

async function follow() {
  const offline = document.getElementById("offline");
  for (let more = true, took = 0; more; ) {
    // A ledger that is slow to answer is asked less often.
    const rest = Math.min(Math.max(EVERY_MS, 10 * took), AT_MOST_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
    if (document.hidden) continue;
    const start = performance.now();
    try {
      more = await refresh();
      offline.hidden = true;
    } catch {
      offline.hidden = false;
    }
    took = performance.now() - start;
  }
}

addEventListener("click", (event) => {
  for (const menu of document.querySelectorAll(".menu[open]")) {
    if (!menu.contains(event.target) || event.target.matches("a")) menu.open = false;
  }
});
if (document.querySelector("[data-follow]")) follow();
