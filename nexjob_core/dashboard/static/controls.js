// Makes each press of a button count once, and keeps the reader's place and selection from page to page.

const SETTLING = 500; // as long as a double click may take
const ACTS = "form[method=post] button:not([hidden]), .actions .button, .toolbar .button";
const TICKS = "input[type=checkbox][name=id]";
const LEFT_FROM = "nexjob-left-from";

const leftFrom = JSON.parse(sessionStorage.getItem(LEFT_FROM));
sessionStorage.removeItem(LEFT_FROM);
let isSending = false;
let isSettling = Boolean(leftFrom);
let settled;

// Another button may have come to lie where the last one was, so for a moment none of them works.
function settle() {
  const mark = (value) => {
    isSettling = value;
    for (const button of document.querySelectorAll(ACTS)) button.ariaDisabled = value || null;
  };
  mark(true);
  clearTimeout(settled);
  settled = setTimeout(mark, SETTLING, false);
}

// The query without the selection. It is cut as text, since a key in it need not be UTF-8.
function fields() {
  return location.search.slice(1).split("&").filter((field) => field && !field.startsWith("ticked="));
}

function address() {
  return `${location.pathname}?${fields().join("&")}`;
}

function showTicks() {
  const all = document.getElementById("choose-all");
  if (!all) return;
  const count = document.querySelectorAll(`${TICKS}:checked`).length;
  all.checked = count === document.querySelectorAll(TICKS).length;
  all.indeterminate = count > 0 && !all.checked;
  document.getElementById("chosen").textContent = `${count} selected`;
}

// Focus goes back to the same row, and never to the one that has taken its place.
function takePlace({ from, top, row, index }) {
  const isBack = from === address();
  if (isBack) scrollTo(0, top);
  const button = isBack && document.getElementById(row)?.querySelectorAll(ACTS)[index];
  const heir = document.querySelector("#notices:has(*)") ?? document.getElementById("main");
  if (button) button.focus({ preventScroll: true });
  if (document.activeElement !== button) heir?.focus({ preventScroll: true });
}

addEventListener("click", (event) => {
  const apps = document.getElementById("apps");
  if (apps && !apps.contains(event.target)) apps.open = false;
  const button = event.target.closest(ACTS);
  if (!button || event.ctrlKey || event.metaKey || event.shiftKey) return;
  if (isSending || isSettling || event.detail > 1) return event.preventDefault();
  const row = button.closest("tr[id], article[id]");
  const index = [...(row?.querySelectorAll(ACTS) ?? [])].indexOf(button);
  sessionStorage.setItem(LEFT_FROM, JSON.stringify({ from: address(), top: scrollY, row: row?.id, index }));
});

addEventListener("submit", ({ target, submitter }) => {
  if ((submitter?.formMethod || target.method) !== "post") return;
  isSending = true;
  submitter.ariaBusy = true;
  // The reader may stop the page from loading. Sending again is safe, since the token works once.
  setTimeout(() => (isSending = false) || (submitter.ariaBusy = null), 10000);
});

addEventListener("change", ({ target }) => {
  if (target.id === "choose-all") {
    for (const box of document.querySelectorAll(TICKS)) box.checked = target.checked;
  } else if (!target.matches(TICKS)) return;
  const ticked = [...document.querySelectorAll(`${TICKS}:checked`)].map((box) => `ticked=${box.value}`);
  const url = new URL(document.URL);
  url.search = [...fields(), ...ticked].join("&");
  history.replaceState(null, "", url);
  showTicks();
});

addEventListener("keydown", (event) => {
  const apps = document.getElementById("apps");
  if (event.repeat && event.key === "Enter" && event.target.matches(ACTS)) event.preventDefault();
  if (event.key === "Escape" && apps?.open) {
    apps.open = false;
    apps.querySelector("summary").focus();
  }
  if (event.key === "/" && !event.target.matches("input:not([type=checkbox]), select")) {
    event.preventDefault();
    document.getElementById("find")?.focus();
  }
});

// A page that the browser has kept whole has spent tokens, and shows what was true before the action.
addEventListener("pageshow", ({ persisted }) => persisted && location.reload());

addEventListener("DOMContentLoaded", () => {
  // On a phone, the sections and the states are rows that scroll.
  for (const link of document.querySelectorAll("aside [aria-current], .tabs [aria-current]")) {
    link.parentNode.scrollLeft = link.offsetLeft - (link.parentNode.clientWidth - link.clientWidth) / 2;
  }
  showTicks();
  if (leftFrom) {
    takePlace(leftFrom);
    settle();
  }
});
