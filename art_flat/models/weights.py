"""Reading a user's weights. Nothing is unpickled beyond tensors and plain containers."""

import pickle
import zipfile
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import Tensor, nn

from art_flat.errors import InputError
from art_flat.settings.framing import Framing

State = dict[str, Tensor]
_WRAPPERS = ("state_dict", "model_state_dict", "model", "net")
_CLASS_KEYS = ("classes", "class_names", "class_to_idx", "idx_to_class", "id2label", "label2id")
_PREFIXES = ("module.", "_orig_mod.", "_model.", "model.", "net.")


def read_weights(path: Path) -> State:
    """A state dict from a ``torch.save`` or safetensors file, bare or under a usual key."""
    return read_checkpoint(path)[0]


def read_checkpoint(path: Path) -> tuple[State, list[str] | None]:
    """The state dict, and the names of its classes if they were saved beside it."""
    if not path.is_file():
        raise InputError(f"There is no weights file {path}.")
    try:
        if path.suffix.lower() == ".safetensors":
            return load_file(path), None
        if zipfile.is_zipfile(path) and any(
            name.endswith("/constants.pkl") for name in zipfile.ZipFile(path).namelist()
        ):
            raise pickle.UnpicklingError("TorchScript")
        saved: Any = torch.load(path, map_location="cpu", weights_only=True)
    except (pickle.UnpicklingError, RuntimeError, EOFError, OSError, KeyError, IndexError, SafetensorError) as error:
        raise InputError(
            f"{path} is damaged, or holds more than tensors and so is not safe to open. "
            "Save the weights with torch.save(model.state_dict(), path)."
        ) from error
    classes = _class_names(saved) if isinstance(saved, dict) else None
    while isinstance(saved, dict) and (inner := [saved[key] for key in _WRAPPERS if isinstance(saved.get(key), dict)]):
        saved = inner[0]
    if not isinstance(saved, dict) or not saved or not all(isinstance(value, Tensor) for value in saved.values()):
        raise InputError(f"{path} holds no state dict. Save one with torch.save(model.state_dict(), path).")
    return dict(saved), classes


def _class_names(checkpoint: dict[str, Any]) -> list[str] | None:
    """From a list, or a dict between names and output numbers in either direction."""
    for names in map(checkpoint.get, _CLASS_KEYS):
        if isinstance(names, dict) and names:
            by_name = all(isinstance(place, int) for place in names.values())
            pairs = [(place, name) for name, place in names.items()] if by_name else list(names.items())
            names = [name for _, name in sorted(pairs, key=lambda pair: int(pair[0]))]
        if isinstance(names, list | tuple) and names:
            return list(map(str, names))
    return None


def bare_state(model: nn.Module) -> State:
    """The weights of the network inside a run's model, which load strictly into that network's own class."""
    return {key.removeprefix("net."): value.cpu() for key, value in model.state_dict().items() if key[:4] == "net."}


def normalisation_note(mean: list[float], std: list[float], framing: Framing | None = None) -> str:
    """What must be done to raw inputs before the bare network takes them."""
    steps = []
    if framing is not None:
        resize = framing.resize
        scaled = f"a shorter side of {resize}" if isinstance(resize, int) else f"{resize[0]}×{resize[1]}"
        steps.append(f"scaled to {scaled} ({framing.filter}) and centre-cropped to {framing.crop[0]}×{framing.crop[1]}")
    if any(mean) or set(std) != {1}:
        numbers = [", ".join(f"{value:.4g}" for value in values) for values in (mean, std)]
        which = "mean {} and std {}".format(*numbers) if len(mean) <= 4 else "the mean and std in config.toml"
        steps.append(f"normalised with {which}")
    return f"weights.pt expects the inputs {', then '.join(steps) or 'as they are, with no normalisation'}."


def split_normalisation(state: State, net: nn.Module) -> tuple[State, tuple[list[float], list[float]] | None]:
    """Weights from a run folder carry their normalisation; others do not."""
    same_keys = state.keys() == net.state_dict().keys()  # A user's own class may be laid out like ours.
    if same_keys or {key for key in state if not key.startswith("net.")} != {"mean", "std"}:
        return state, None
    bare = {key.removeprefix("net."): value for key, value in state.items() if key.startswith("net.")}
    return bare, (state["mean"].flatten().tolist(), state["std"].flatten().tolist())


def load_into(net: nn.Module, state: State, new_head: int | None, source: object) -> int | None:
    """Load every tensor. With ``new_head``, a last layer of that many outputs may stay new if the saved one differs.

    :return: The width of the saved head if it was left out.
    """
    own = net.state_dict()
    for prefix in _PREFIXES:
        if state.keys() != own.keys() and all(key.startswith(prefix) for key in state):
            state = {key.removeprefix(prefix): value for key, value in state.items()}
    reshaped = [key for key in own if key in state and own[key].shape != state[key].shape]
    head = [key for key in reshaped if len(own[key]) == new_head and own[key].shape[1:] == state[key].shape[1:]]
    trouble = {
        "missing": [key for key in own if key not in state and not key.endswith("num_batches_tracked")],
        "unexpected": [key for key in state if key not in own],
        "of another shape": [key for key in reshaped if key not in head],
    }
    if found := [f"{len(keys)} {what} (such as {keys[0]})" for what, keys in trouble.items() if keys]:
        raise InputError(f"The weights in {source} do not fit the model: {'; '.join(found)}.")
    net.load_state_dict({key: value for key, value in state.items() if key not in head}, strict=False)
    return len(state[head[0]]) if head else None
