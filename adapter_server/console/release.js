// The controls for a whole name: its split, its rollout, and its removal.

import { button, dangerous } from "./buttons.js";
import { element, find, formatTime, versionNames } from "./dom.js";
import { complaintAbout } from "./forms.js";
import { change } from "./pages.js";
import { send } from "./shown.js";

const ENDS = { finished: "has finished", overtaken: "has ended" };

export function releaseControls(adapter) {
  const { name, traffic, rollout } = adapter;
  const isSplit = Object.keys(traffic).length > 0;
  const isRollingOut = rollout?.state === "running";
  const endSplit = async () => `Version ${(await send("PATCH", "", { traffic: null })).version} has all the traffic.`;
  const remove = async () => {
    const { dropped_versions: dropped } = await send("DELETE", "");
    location.hash = "#adapters";
    return dropped.length ? `Removed ${name}. This deleted ${versionNames(name, dropped)}.` : `Removed ${name}.`;
  };
  const caution = isRollingOut ? "New shares, a promotion or a rollback end the rollout." : isSplit ? "A promotion or a rollback ends the split." : "";
  const whyNoSplit = `An embedder is never split, since vectors of two versions must not share an index. Build a new index with ${name}@N, and then promote that version.`;
  const apply = element("button", { className: "primary" }, "Apply shares");
  const form = element(
    "form",
    { id: "release", className: "bar changes" },
    ...(adapter.pooling ? [] : [apply, element("button", { type: "reset" }, "Reset shares")]),
    ...(isSplit && !isRollingOut ? [button("End split", endSplit)] : []),
    element("p", { className: "quiet fill check" }, adapter.pooling ? whyNoSplit : caution),
    ...(adapter.is_transient ? [] : [sharingButton(adapter)]),
    dangerous("Remove", "Confirm: remove every version", remove),
  );
  form.onsubmit = (event) => {
    event.preventDefault();
    change(apply, () => applyShares(adapter));
  };
  return form;
}

// Either way changes who may use the name, so both ask first.
function sharingButton({ name, shared }) {
  const toggle = async () => `${name} is ${(await send("PATCH", "", { shared: !shared })).shared ? "shared with every tenant" : "no longer shared"}.`;
  const made = shared ? dangerous("Stop sharing", "Confirm: other tenants lose it", toggle) : dangerous("Share with tenants", "Confirm: every tenant may use it", toggle);
  made.className = "admins";
  return made;
}

async function applyShares({ name, version: current }) {
  const fields = [...find("#versions").querySelectorAll("input")];
  const shares = fields.map((field) => [Number(field.closest("article").dataset.version), field.valueAsNumber || 0]);
  const total = shares.reduce((sum, [, share]) => sum + share, 0);
  const edited = fields.findLast(({ value, defaultValue }) => value !== defaultValue) ?? fields[0];
  if (Math.abs(total - 100) > 1e-7) throw complaintAbout(edited, `the shares add up to ${Number(total.toFixed(6))}; make them add up to 100`);
  const all = shares.findIndex(([number, share]) => share === 100 && number !== current);
  if (all >= 0) throw complaintAbout(fields[all], `all the traffic would make version ${shares[all][0]} current; press its own button for that`);
  const onDone = () => fields.forEach((field) => (field.defaultValue = field.value));
  const reply = await send("PATCH", "", { traffic: Object.fromEntries(shares) }, { onDone });
  return Object.keys(reply.traffic).length ? `The traffic of ${name} is split.` : `Version ${reply.version} has all the traffic.`;
}

export function rolloutCard({ rollout }) {
  const { id, plan, incumbent, step, state, reason, changed_at: changedAt, started_by: startedBy } = rollout;
  const isRunning = state === "running";
  // It names the rollout in place of an ETag, so that it works whichever step has been reached.
  const stop = async () => {
    const { rollout: after } = await send("DELETE", `?id=${id}`, undefined, { kind: "rollouts", etag: null });
    return after.state === "stopped" ? `The rollout is stopped, and version ${incumbent} has all the traffic.` : `The rollout had ended already: ${after.reason}.`;
  };
  const stopper = button("Stop rollout", stop, { className: "danger changes" });
  // The button of a later rollout inherits neither the focus nor the place under the pointer.
  stopper.dataset.name = `Stop rollout ${id}`;
  const steps = plan.steps.map((share, at) => element("span", { className: `tag ${isRunning && at === step ? "current" : ""}`, ariaCurrent: at === step ? "step" : null }, `${share}%`));
  const end = ENDS[state] ?? `has given all traffic back to version ${incumbent}`;
  return element(
    "div",
    { id: "rollout", className: "card", role: "group", ariaLabel: "Rollout" },
    element(
      "div",
      { className: "bar" },
      element("h3", { className: "fill check" }, `${isRunning ? "Rollout" : "Last rollout"} of version ${plan.version}, by ${startedBy}`),
      ...(isRunning ? [stopper] : []),
    ),
    isRunning
      ? element("div", { className: "bar" }, ...steps, `Version ${plan.version} has had ${plan.steps[step]}% since ${formatTime(changedAt)}.`)
      : element("p", { className: state === "worse" ? "refusal" : "" }, `It ${end}: ${reason}. That was on ${formatTime(changedAt)}.`),
  );
}
