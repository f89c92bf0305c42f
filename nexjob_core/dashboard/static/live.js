// Keeps the page up to date, by fetching it again and changing only what differs. It builds on controls.js.

const INTERVAL = 2000;
const PAUSED = "nexjob-paused";
const ATTENTION = 30000; // a pointer that has rested for longer holds nothing, or a screen left alone would go stale
const CONTROLS = "a, button, input, select, summary";

let touchedAt = performance.now();
let isWaiting = false;

function morph(old, fresh) {
  if (old.nodeType !== Node.ELEMENT_NODE) {
    if (old.nodeValue !== fresh.nodeValue) old.nodeValue = fresh.nodeValue;
    return;
  }
  if (old.hasAttribute("data-own") || old.isEqualNode(fresh)) return;
  for (const name of new Set([...old.getAttributeNames(), ...fresh.getAttributeNames()])) {
    const value = fresh.getAttribute(name);
    if (name === "open" || value === old.getAttribute(name)) continue;
    if (value === null) old.removeAttribute(name);
    else old.setAttribute(name, value);
  }
  morphChildren(old, fresh);
}

// A node with an id is only ever matched with itself, so a button never comes to stand for another row.
function morphChildren(old, fresh) {
  const idOf = (node) => node.getAttribute?.("id"); // a form's `id` property may be one of its fields
  const named = new Map([...old.children].filter(idOf).map((node) => [idOf(node), node]));
  const unnamed = [...old.childNodes].filter((node) => !idOf(node));
  const wanted = [...fresh.childNodes].map((node) => {
    const at = idOf(node) ? -1 : unnamed.findIndex((each) => each.nodeName === node.nodeName);
    const match = at < 0 ? named.get(idOf(node)) : unnamed.splice(at, 1)[0];
    named.delete(idOf(node));
    if (match?.nodeName !== node.nodeName) return node;
    morph(match, node);
    return match;
  });
  const kept = new Set(wanted);
  for (const node of [...old.childNodes]) if (!kept.has(node)) node.remove();
  wanted.forEach((node, at) => {
    if (old.childNodes[at] !== node) old.insertBefore(node, old.childNodes[at] ?? null);
  });
}

// What the reader may be about to press: whatever has the focus, and all that is in the row under the pointer.
function aimedAt() {
  const hovered = [...document.querySelectorAll("main :hover")].at(-1);
  const row = hovered?.closest("tr, article, .toolbar, .actions, .pager");
  const pointed = row ? row.querySelectorAll(CONTROLS) : [hovered?.closest(CONTROLS)];
  return [...pointed, document.querySelector(`main :is(${CONTROLS}):focus-visible`)].filter(Boolean);
}

// Tries the update on a hidden copy of the page, to see whether any of these would move or change its meaning.
function wouldDisturb(controls, fresh) {
  if (!controls.length) return false;
  const copy = document.body.cloneNode(true);
  const [ours, theirs] = [document.body, copy].map((body) => [...body.querySelectorAll(CONTROLS)]);
  morph(copy, fresh.cloneNode(true));
  copy.classList.add("trial");
  document.documentElement.append(copy);
  const meaning = (control) => `${control.ariaLabel} ${control.getAttribute("href")}`;
  const isDisturbed = controls.some((control) => {
    const twin = theirs[ours.indexOf(control)];
    const [was, is] = [control, twin].map((each) => each.getBoundingClientRect());
    const middle = (was.left + was.right) / 2;
    const stays = Math.abs(was.top - is.top) < 2 && is.left <= middle && middle <= is.right;
    return !stays || meaning(twin) !== meaning(control);
  });
  copy.remove();
  return isDisturbed;
}

function update(fresh) {
  // A page that became shorter would scroll.
  document.documentElement.style.minHeight = scrollY ? `${scrollY + innerHeight}px` : "";
  const isDisturbing = wouldDisturb(aimedAt(), fresh);
  isWaiting = isDisturbing && performance.now() - touchedAt < ATTENTION;
  if (isWaiting) return morph(document.getElementById("notices"), fresh.querySelector("#notices"));
  const focused = document.activeElement;
  morph(document.body, fresh);
  if (focused !== document.activeElement) {
    (focused.isConnected ? focused : document.getElementById("main"))?.focus({ preventScroll: true });
  }
  showTicks();
  if (isDisturbing || isSettling) settle();
}

function isHeld() {
  const choosing = document.querySelector("input:checked, select:focus, :active");
  return Boolean(sessionStorage.getItem(PAUSED) || isSending || choosing || !getSelection().isCollapsed);
}

function showState() {
  const button = document.getElementById("live");
  if (!button || !document.body.hasAttribute("data-live")) return;
  const stale = !document.getElementById("stale").hidden;
  const held = sessionStorage.getItem(PAUSED) || isWaiting || document.querySelector("input:checked");
  button.hidden = false;
  button.textContent = stale ? "Out of date" : held ? "Frozen" : "Live";
  button.className = `dot ${stale ? "bad" : held ? "warn" : "good"}`;
}

function showProblem(text) {
  const notice = document.getElementById("stale");
  if (!notice) return;
  notice.hidden = !text;
  notice.textContent = text ? `This page is out of date. ${text}` : "";
}

async function refresh() {
  let response, page;
  try {
    // Not location.href, which fetch refuses if it holds a password.
    const url = location.origin + location.pathname + location.search;
    response = await fetch(url, { signal: AbortSignal.timeout(30000) });
    page = new DOMParser().parseFromString(await response.text(), "text/html");
  } catch {
    return showProblem("The dashboard does not answer.");
  }
  if (!response.ok || !page.body.hasAttribute("data-live")) {
    return showProblem(page.getElementById("problem")?.textContent ?? "Reload it.");
  }
  showProblem("");
  if (isHeld()) return;
  if (response.redirected) return location.replace(response.url);
  update(page.body);
  document.title = page.title;
}

async function keepUp() {
  const began = performance.now();
  if (!document.hidden && !isHeld()) await refresh();
  showState();
  // A store that is slow to answer is asked less often.
  setTimeout(keepUp, Math.min(Math.max(INTERVAL, 5 * (performance.now() - began)), 15000));
}

addEventListener("click", ({ target }) => {
  if (target.id !== "live") return;
  if (sessionStorage.getItem(PAUSED)) sessionStorage.removeItem(PAUSED);
  else if (!isWaiting) sessionStorage.setItem(PAUSED, "yes");
  isWaiting = false;
  showState();
});
addEventListener("change", showState);
for (const type of ["pointermove", "pointerdown", "keydown", "wheel"]) {
  addEventListener(type, () => (touchedAt = performance.now()), { passive: true });
}

showState();
if (document.body.hasAttribute("data-live")) setTimeout(keepUp, INTERVAL);
