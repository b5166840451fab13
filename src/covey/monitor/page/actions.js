// What the owner can do to the run. Each action first says what will happen.
import { $, list, offer, write } from "./dom.js";
import { number, sentence } from "./format.js";
import { act, hasKey } from "./server.js";

const isTraining = (run) => run.state === "training";
const ACTIONS = [
  {
    action: "save",
    title: "Save now",
    isPossible: (run) => run.peers.length > 0,
    consequence: (run, { folder }) =>
      `The monitor downloads the state of ${run.run_id} from a peer, and writes a checkpoint to ${folder} on its own machine. Training goes on.`,
  },
  {
    action: "download",
    title: "Download the model",
    isPossible: (run) => run.state !== "waiting",
    consequence: (run) =>
      `The monitor fetches the newest agreed weights of ${run.run_id}, without any frozen ones, and this browser saves them. The run does not change.`,
  },
  {
    action: "change_rate",
    title: "Change the learning rate",
    fields: ["rate", "group"],
    isPossible: isTraining,
    consequence: (run) =>
      `All peers of ${run.run_id} take this rate at the same epoch, and any schedule is rescaled to it. Joiners and checkpoints carry it. If the parameter groups have different rates, give the number of one, counting from 0.`,
    details: () => ({ rate: Number($("rate").value), group: $("group").value ? $("group").valueAsNumber : null }),
  },
  {
    action: "roll_back",
    title: "Roll back",
    fields: ["checkpoint"],
    isPossible: isTraining,
    consequence: (run, { restorable }) =>
      restorable.length
        ? `All peers of ${run.run_id} give up their state of epoch ${number(run.epoch)}, and go on from this checkpoint. The training since then is undone.`
        : "There is no checkpoint to go back to. Peers keep some if they call opt.resume(folder), and the monitor does with --checkpoints.",
    details: () => JSON.parse($("checkpoint").value),
  },
  {
    action: "stop",
    title: "Stop the run",
    isPossible: isTraining,
    consequence: (run, { folder }) =>
      `All peers of ${run.run_id} end their training, now at epoch ${number(run.epoch)}, and the monitor writes the final state to ${folder} on its own machine.`,
  },
];

export function showActions(run) {
  $("viewer").hidden = hasKey();
  $("actions").hidden = !hasKey();
  list($("actions"), "button", ACTIONS, (button, action) => {
    write(button, `${action.title}…`);
    button.disabled = !action.isPossible(run);
    button.onclick = () => ask(run, action);
  });
}

async function ask(run, action) {
  const facts = await act(run.run_id, { action: "look" });
  if (facts.error) return write($("outcome"), facts.error, "failure");
  write($("question"), `${action.title}?`);
  write($("consequence"), action.consequence(run, facts));
  write($("confirm"), action.title);
  offer($("checkpoint"), facts.restorable.map(([generation, epoch, place]) => [
    JSON.stringify({ generation, epoch }),
    sentence(`epoch ${number(epoch)}`, generation && `generation ${generation}`, `in ${place}`),
  ]));
  for (const id of ["rate", "group", "checkpoint"]) $(id).disabled = $(id).parentNode.hidden = !action.fields?.includes(id);
  $("confirmation").onsubmit = (event) => {
    event.preventDefault();
    $("confirmation").close();
    perform(run, action);
  };
  $("confirmation").showModal();
}

async function perform(run, { action, title, details }) {
  write($("outcome"), `${title}: under way…`, "");
  const { error, message, ticket } = await act(run.run_id, { action, ...details?.() });
  write($("outcome"), error ?? message, error ? "failure" : "");
  if (ticket) Object.assign(document.createElement("a"), { href: `download/${ticket}`, download: "" }).click();
}

$("cancel").onclick = () => $("confirmation").close();
$("rate").oninput = ({ target }) => {
  const rate = Number(target.value);
  target.setCustomValidity(rate > 0 && rate < Infinity ? "" : "Give a number above zero, such as 3e-4.");
};
