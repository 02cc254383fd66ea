// Keeps a page current: fetch what it follows, and swap the parts marked data-live that changed.
// Whenever it cannot, it says so.
const AT_MOST_MS = 10000;
const { here, page, follow, every } = document.querySelector("main").dataset;
const parts = [...document.querySelectorAll("[data-live]")];
const served = new Map(parts.map((part) => [part, part.innerHTML]));
const WHY = {
  0: "This page is not updating: you are signed out. Reload it to sign in.",
  404: "This page is out of date: what it shows has been deleted.",
};
let asked = 0;

function inUse(part) {
  const selection = getSelection();
  const selected = !selection.isCollapsed && selection.containsNode(part, true);
  return selected || part.querySelector("details[open], :focus-visible, :active");
}

// Returns why the page is behind, if it is.
async function catchUp() {
  const turn = ++asked;
  const signal = AbortSignal.timeout(AT_MOST_MS);
  const response = await fetch(follow, { redirect: "manual", headers: { "X-Page": page }, signal });
  if (response.status in WHY) return WHY[response.status];
  if (!response.ok) throw new Error(response.statusText);
  const latest = new DOMParser().parseFromString(await response.text(), "text/html");
  let behind = "";
  for (const [part, html] of turn === asked ? served : []) {
    const fresh = latest.getElementById(part.id);
    if (!fresh || fresh.innerHTML === html) continue;
    if (!fresh.hasAttribute("data-live")) location.reload();
    else if (inUse(part)) behind = "Updates wait while you have something selected or open.";
    else {
      served.set(part, fresh.innerHTML);
      part.replaceChildren(...fresh.childNodes);
    }
  }
  return behind;
}

export async function refresh() {
  const offline = document.getElementById("offline");
  const why = await catchUp().catch(() => "This page is not updating: the server does not answer.");
  if (offline.textContent !== why) offline.textContent = why;
  offline.hidden = !why;
}

async function keepUp() {
  for (let took = 0; ; ) {
    // A ledger that is slow to answer is asked less often.
    const rest = Math.min(Math.max(1000 * every, 10 * took), AT_MOST_MS);
    await new Promise((resolve) => setTimeout(resolve, rest));
    const start = performance.now();
    if (!document.hidden) await refresh();
    took = performance.now() - start;
  }
}

if (follow) {
  // A reload or a copied link then opens this batch, whichever has its name by then.
  history.replaceState(null, "", here + location.hash);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
  keepUp();
}
