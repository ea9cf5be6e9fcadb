"""What a model was trained to predict. Its weights do not tell, so a wrong guess gives garbage."""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

from safetensors import safe_open

from sdfast.errors import SdfastError
from sdfast.models.sources.locations import reading
from sdfast.models.sources.yaml_files import says_velocity

_VELOCITY = {"prediction_type": "v_prediction"}
PREDICTIONS: dict[str, dict[str, Any]] = {  # with what each sets in a scheduler's config
    "epsilon": {"prediction_type": "epsilon", "rescale_betas_zero_snr": False},
    "v": _VELOCITY,
    "v-zero-snr": _VELOCITY | {"rescale_betas_zero_snr": True, "timestep_spacing": "trailing"},
}
_OTHER_NAMES = {"eps": "epsilon", "v-prediction": "v", "v-pred": "v"}


def checked_prediction(prediction: str) -> str:
    name = prediction.strip().lower().replace("_", "-")
    if (name := _OTHER_NAMES.get(name, name)) not in PREDICTIONS:
        raise SdfastError(f"prediction should be one of {', '.join(PREDICTIONS)}, not {prediction!r}")
    return name


def marked_schedule(file: Path) -> dict[str, Any]:
    """Trainers mark a checkpoint that predicts velocity with empty tensors, or in its header."""
    with reading(file), safe_open(file, "pt") as stored:
        keys, header = stored.keys(), stored.metadata() or {}
    if "v_pred" not in keys and header.get("modelspec.prediction_type") != "v":
        return {}
    return PREDICTIONS["v-zero-snr" if "ztsnr" in keys else "v"]


def correction(schedule: Mapping[str, Any], file: Path | None, given: str | None) -> str | None:
    """The prediction that is `given`, or that a .yaml beside the file says, unless the schedule has it."""
    told = given or ("v" if file and says_velocity(file) else None)
    known = {**PREDICTIONS["epsilon"], **schedule}
    return told if told and known | PREDICTIONS[told] != known else None
