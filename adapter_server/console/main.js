// Switches pages, asks for the key, and keeps the visible page fresh.

import * as api from "./api.js";
import { setUpAdding } from "./add.js";
import { setUpDetails } from "./details.js";
import { attempt, find, setText } from "./dom.js";
import { setBaseModel } from "./playground.js";
import { refreshSlots } from "./slots.js";
import { refreshTable, setUpTable } from "./table.js";

const REFRESH_MS = 1500;
const keyDialog = find("#key-dialog");
const page = () => (location.hash === "#playground" ? "playground" : "adapters");
let askedForKey = false;

async function refresh() {
  try {
    if (page() === "adapters" || !find("#base-model").textContent) {
      const [baseModel] = await Promise.all([refreshSlots(), refreshTable()]);
      showBaseModel(baseModel);
    }
    setText(find("#trouble"), "");
  } catch (error) {
    const needsKey = error.status === 401;
    setText(find("#trouble"), needsKey ? "This server needs its admin key; press Admin key." : error.message);
    if (needsKey && !askedForKey) keyDialog.showModal();
    askedForKey ||= needsKey;
    // The playground also works where the admin routes are closed.
    if (error.status === 403 && !find("#base-model").textContent) {
      await api.call("models").then(({ data }) => showBaseModel(data[0].id), () => {});
    }
  }
}

function showBaseModel(name) {
  setText(find("#base-model"), name);
  setBaseModel(name);
}

function showPage() {
  for (const name of ["adapters", "playground"]) {
    find(`#${name}-page`).hidden = name !== page();
    find(`nav [href="#${name}"]`).ariaCurrent = name === page() ? "page" : null;
  }
}

async function reportChange(notice) {
  setText(find("#notice"), notice);
  await refresh();
}

find("#change-key").onclick = () => keyDialog.showModal();
find("form", keyDialog).onsubmit = (event) => {
  event.preventDefault();
  attempt(find(".primary", keyDialog), find(".refusal", keyDialog), async () => {
    const key = event.target.key.value.trim();
    event.target.reset();
    await api.useKey(key).catch((error) => {
      throw error.status === 401 ? new Error("that is not this server's admin key") : error;
    });
    keyDialog.close();
    await refresh();
  });
};
for (const button of document.querySelectorAll("[data-closes]")) {
  button.onclick = () => button.closest("dialog").close();
}
addEventListener("hashchange", () => {
  setText(find("#notice"), "");
  showPage();
  refresh();
});

const showDetails = setUpDetails(reportChange);
setUpTable(refresh, showDetails);
setUpAdding(reportChange, showDetails);
showPage();
for (;;) {
  if (!document.hidden && !keyDialog.open) await refresh();
  await new Promise((resume) => setTimeout(resume, REFRESH_MS));
}
