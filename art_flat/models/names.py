"""Models' names as people write them."""

import re
from pathlib import Path

from art_flat.errors import InputError, unknown
from art_flat.models.architectures import ARCHITECTURES
from art_flat.runtime.old_packages import import_timm
from art_flat.runtime.plugins import anchored
from art_flat.settings.names import OBJECT

LIBRARIES = ("torchvision", "timm", "hf")
_SPELLINGS = {
    "smallcnn": "cnn",
    "wideresnet2810": "wrn-28-10",
    **{name.replace("-", ""): name for name in ARCHITECTURES},
}


def canonical_name(name: str) -> str:
    """One of ours, ``LIBRARY:NAME``, ``module:factory`` or ``/path/file.py:factory``."""
    ours = _SPELLINGS.get(name.lower().replace("-", "").replace("_", ""))
    if ours is not None or name == OBJECT:
        return ours or name
    on_hub = re.sub(r"^(hf:|huggingface:|https://huggingface\.co/)", "", name)
    if is_hub_folder(on_hub):
        return f"hf:{Path(on_hub).expanduser().resolve()}"
    if (found := re.fullmatch(r"(torchvision|timm)[:/]([^:]+)", on_hub)) is not None:
        return ":".join(found.groups())
    if on_hub != name or (re.fullmatch(r"\w[\w.-]*/[\w.-]+", name) and not Path(name).parent.exists()):
        return f"hf:{on_hub}"
    if ":" in name:
        return anchored(name)
    import torchvision

    if name in torchvision.models.list_models(torchvision.models):
        return f"torchvision:{name}"
    if import_timm().is_model(name):
        return f"timm:{name}"
    forms = ["torchvision:NAME", "timm:NAME", "hf:NAME", "a Hugging Face folder", "file.py:factory"]
    raise InputError(unknown("model", name, [*ARCHITECTURES, *forms]))


def library_of(name: str) -> str | None:
    return library if (library := name.partition(":")[0]) in LIBRARIES else None


def is_hub_folder(path: str | Path) -> bool:
    """Whether ``save_pretrained`` wrote it."""
    return (Path(path).expanduser() / "config.json").is_file()
