"""Run as a script: load a submission as RobustBench's maintainers would, and print its clean accuracy.

Arguments: the submission folder, the model's name, the data set, the threat model, and an .npz of x and y.
"""

import runpy
import sys
from pathlib import Path


def main(folder: str, name: str, dataset: str, threat: str, data: str) -> None:
    sys.modules["art_flat"] = None  # type: ignore[assignment]  # The submission must stand without it.
    sys.path.insert(0, folder)
    import numpy as np
    import torch

    robustbench = runpy.run_path(str(Path(__file__).parents[2] / "runtime" / "old_packages.py"))[
        "import_with_stand_ins"
    ]()
    enums = robustbench.model_zoo.enums
    zoo = robustbench.model_zoo.model_dicts[enums.BenchmarkDataset(dataset)][enums.ThreatModel(threat)]
    zoo.update([runpy.run_path(str(Path(folder) / "zoo_entry.py"))["entry"]])
    model = robustbench.load_model(name, Path(folder) / "models", dataset, threat)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    torch.backends.cudnn.conv.fp32_precision = "ieee"  # type: ignore[attr-defined]
    with np.load(data) as arrays:
        x, y = torch.from_numpy(arrays["x"]), torch.from_numpy(arrays["y"])
    print(robustbench.utils.clean_accuracy(model.to(device), x, y, batch_size=250, device=device))


if __name__ == "__main__":
    main(*sys.argv[1:])
