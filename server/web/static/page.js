// Loads a page, keeps it current, sends its forms, and follows its logs.

const REFRESH_MS = 2500;
const LOG_POLL_MS = 1000;
const LOG_CHARACTERS_MAX = 500_000;
const TERMINAL_CODES = /\x1b\[[0-9;?]*[A-Za-z]/g;

const byId = (id) => document.getElementById(id);
const pause = (ms) => new Promise((resolve) => setTimeout(resolve, ms));
const signed = () => ({ "Cellsched-Session": localStorage.session ?? "none" });

async function call(url, method = "GET", body = undefined) {
  const headers = signed();
  if (body) headers["Content-Type"] = "application/json";
  const response = await fetch(url, { method, headers, body: JSON.stringify(body) });
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

function refuse(error) {
  byId("refusal").textContent = error?.message.replaceAll("`", '"') ?? "";
  byId("refusal").hidden = !error;
}

// Loading and refreshing

const fetchPage = () => fetch(location.href, { headers: signed() });
const parse = async (response) => new DOMParser().parseFromString(await response.text(), "text/html");

async function load() {
  const page = await parse(await fetchPage());
  document.title = page.title;
  document.body.replaceWith(page.body);
}

function isInUse(part) {
  const selection = getSelection();
  const isSelected = !selection.isCollapsed && selection.containsNode(part, true);
  return isSelected || part.querySelector("input:focus, select:focus");
}

// Changes only what differs, so that focus, hovering and a click under way survive.
function mend(node, fresh) {
  if (node.isEqualNode(fresh)) return;
  const children = [...node.childNodes];
  const freshChildren = [...fresh.childNodes];
  if (children.length !== freshChildren.length || !node.cloneNode().isEqualNode(fresh.cloneNode())) {
    node.replaceWith(fresh);
  } else {
    children.forEach((child, place) => mend(child, freshChildren[place]));
  }
}

async function refresh() {
  const response = await fetchPage();
  if (response.status === 401) location.reload();
  if (!response.ok) throw new Error(response.statusText);
  const page = await parse(response);
  for (const fresh of page.querySelectorAll("[data-live]")) {
    if (!isInUse(byId(fresh.id))) mend(byId(fresh.id), fresh);
  }
}

async function keepCurrent() {
  for (;;) {
    await pause(REFRESH_MS);
    if (document.hidden) continue;
    byId("stale").hidden = await refresh().then(() => true, () => false);
  }
}

// Forms

function enter(session) {
  localStorage.session = session;
  if (location.pathname.endsWith("/sign-in")) location.replace(`./${location.search}`);
  else location.reload();
}

async function send(form) {
  const { method = "POST", confirm: question, then } = form.dataset;
  if (question && !confirm(question)) return;
  const answer = await call(form.action, method, Object.fromEntries(new FormData(form)));
  if (then === "enter") return enter(answer);
  if (then === "reload") return location.reload();
  document.activeElement.blur();
  await refresh();
}

document.addEventListener("submit", (event) => {
  if (event.target.matches("[role=search]")) return;
  event.preventDefault();
  refuse(null);
  send(event.target).catch(refuse);
});

function redeemCode() {
  const code = location.hash.slice(1);
  if (!code || !location.pathname.endsWith("/sign-in")) return;
  history.replaceState(null, "", location.pathname + location.search);
  call(byId("sign-in").action, "POST", { code }).then(enter, refuse);
}

// Logs

function append(pane, text) {
  const isAtEnd = pane.scrollTop + pane.clientHeight >= pane.scrollHeight - 8;
  pane.append(text.replace(TERMINAL_CODES, ""));
  if (pane.textContent.length > LOG_CHARACTERS_MAX) {
    const end = pane.textContent.slice(-LOG_CHARACTERS_MAX / 2);
    pane.textContent = `[earlier output is left out: see "cellsched logs"]\n${end}`;
  }
  if (isAtEnd) pane.scrollTop = pane.scrollHeight;
}

async function follow(pane) {
  const decoder = new TextDecoder();
  const note = byId(`${pane.id}-note`);
  for (let offset = 0; ; ) {
    try {
      const part = await call(`${pane.dataset.log}&offset=${offset}`);
      const bytes = Uint8Array.from(atob(part.base64), (character) => character.charCodeAt(0));
      note.textContent = part.missing ?? "";
      if (bytes.length) {
        const gap = part.offset > offset ? `[${part.offset - offset} bytes were not kept]\n` : "";
        append(pane, gap + decoder.decode(bytes, { stream: true }));
        offset = part.offset + bytes.length;
        continue;
      }
    } catch (error) {
      note.textContent = error.message;
    }
    do await pause(LOG_POLL_MS);
    while (document.hidden);
  }
}

if (byId("empty")) await load().catch(refuse);
redeemCode();
addEventListener("hashchange", redeemCode);
document.querySelectorAll("[data-log]").forEach(follow);
if (document.querySelector("[data-live]")) keepCurrent();
