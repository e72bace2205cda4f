"""What a learner writes: its result as an ordinary checkpoint, and the state from which a run goes on."""

from collections import defaultdict
from pathlib import Path

import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from pipelines.training.devices import gathered, placed_like, random_state, set_random_state
from pipelines.training.jobs import Run
from pipelines.training.learner import Learner
from registry.store.files import new_file
from registry.weights.architecture import quietly
from registry.weights.layouts import HEAD_START, MODEL_CONFIG


def save_result(learner: Learner, folder: Path, base_name: str | None, revision: str | None) -> None:
    """Write an ordinary checkpoint or adapter. A new head comes with its labels, its start and its tokenizer."""
    runner = learner.runner
    is_lora = learner.training.method == "lora"
    state = _whole_state(learner) if learner.training.shard else None
    with quietly(), learner.devices.first_writes() as writes:
        if not writes:
            return
        if is_lora:
            config = learner.saved.peft_config["default"]
            config.base_model_name_or_path = base_name
            config.revision = revision
            learner.saved.save_pretrained(folder, save_embedding_layers=False)
            (folder / "README.md").unlink(missing_ok=True)
        else:
            learner.saved.save_pretrained(folder, state_dict=state)
        if learner.restored and is_lora:  # PEFT saves only whole modules, and this is tied.
            own = {f"base_model.model.{name}": gathered(learner.parameters[name]) for name in learner.restored}
            path = folder / "adapter_model.safetensors"
            save_file(load_file(path) | own, path, {"format": "pt"})
        if learner.head_start or runner.masked:
            save_file(learner.head_start, folder / HEAD_START)
            runner.tokenizer.save_pretrained(folder)
            if is_lora:
                runner.model.config.to_json_file(folder / MODEL_CONFIG)


def save_state(learner: Learner, path: Path, run: Run) -> None:
    """Write all that resuming needs, as a safetensors file."""
    devices = learner.devices
    tensors = {f"random/{kind}": devices.from_all(own) for kind, own in random_state(devices.device).items()}
    tensors |= {f"scaler/{name}": torch.tensor(value) for name, value in learner.passes.scaler.state_dict().items()}
    for name, parameter in learner.parameters.items():
        state = {"value": parameter, **learner.optimizer.state[parameter]}
        tensors |= {f"{field}/{name}": devices.for_the_first(value) for field, value in state.items()}
    with devices.first_writes() as writes:
        if writes:
            with new_file(path) as temporary:
                save_file(tensors, temporary, {"run": run.to_bytes().decode()})


def run_in(path: Path) -> Run | None:
    """The record of the run that left a state, if there is one."""
    if not path.exists():
        return None
    with safe_open(path, "pt") as file:
        return Run.parse(file.metadata()["run"].encode(), path)


@torch.no_grad()
def load_state(learner: Learner, path: Path) -> None:
    """Take up what `save_state` wrote, even with another number of processes."""
    fields = defaultdict[str, dict[str, torch.Tensor]](dict)
    for key, value in load_file(path).items():
        field, _, name = key.partition("/")
        fields[field][name] = value
    states = {kind: own[learner.devices.number % len(own)].clone() for kind, own in fields.pop("random").items()}
    set_random_state(learner.device, states)
    learner.passes.scaler.load_state_dict({name: value.item() for name, value in fields.pop("scaler", {}).items()})
    for field, values in fields.items():
        for name, value in values.items():
            parameter = learner.parameters[name]
            if field == "value":
                parameter.copy_(placed_like(parameter, value))
            else:
                learner.optimizer.state[parameter][field] = placed_like(parameter, value)


def _whole_state(learner: Learner) -> dict[str, torch.Tensor]:
    """A sharded model's tensors in one piece. Tied tensors stay one."""
    state = learner.runner.model.state_dict(keep_vars=True)
    distinct = {id(tensor): tensor for tensor in state.values()}
    whole = {key: learner.devices.for_the_first(tensor) for key, tensor in distinct.items()}
    return {name: whole[id(tensor)] for name, tensor in state.items()}
