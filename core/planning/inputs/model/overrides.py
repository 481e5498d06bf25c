"""Applies `--json-model-override-args` to a config, and refuses any key that the model would not read."""

from collections.abc import Mapping
from typing import Any

from core.api.models import Config
from core.planning.problems import Edit, Problem
from core.planning.wording import nearest

_TEXT, _FULL = "text_config", "full_attention"
_MERGED = (_TEXT, "vision_config", "audio_config", "rope_parameters", _FULL, "sliding_attention")
"""The nested config objects that an override is merged into, key by key. Any other object is replaced whole."""
_UNSCALED = ("rope_theta", "partial_rotary_factor")
"""The keys of `rope_parameters` that transformers 4 kept outside `rope_scaling`."""
_OLD_AND_NEW = [("torch_dtype", "dtype"), ("type", "rope_type")]


def overridden(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved config with the overrides applied.

    transformers 4 and 5 spell some keys differently. An override in either spelling replaces a value saved in the
    other.
    """
    merged = {key: value for key, value in saved.items() if not _is_superseded(key, overrides)}
    merged |= _rope_before_overrides(saved, overrides)
    for key, value in overrides.items():
        merges = key in _MERGED and isinstance(value, dict) and isinstance(merged.get(key), dict)
        merged[key] = overridden(merged[key], value) if merges else value
    return merged


def pixel_limits(mm_process_config: Mapping[str, Any]) -> dict[str, Any]:
    """Return the part of `--mm-process-config` that core follows, as overrides of `preprocessor_config.json`."""
    image = mm_process_config.get("image")
    return {key: image[key] for key in ("min_pixels", "max_pixels") if isinstance(image, dict) and key in image}


def override_problems(overrides: Mapping[str, Any], saved: Mapping[str, Any], config: Config) -> list[Problem]:
    """Return a problem for each override key that the model does not read, with an edit that corrects the keys.

    The model must already have been described from `config`, which records the keys that were read.
    """
    corrected, unknown_keys = _correct_keys(overrides, saved, config, "")
    edits = (Edit("json_model_override_args", corrected),)
    return [Problem(f"--json-model-override-args sets {each}", edits) for each in unknown_keys]


def _is_superseded(key: str, overrides: Mapping[str, Any]) -> bool:
    return any(key in pair and set(pair) - {key} <= overrides.keys() for pair in _OLD_AND_NEW)


def _rope_before_overrides(saved: Mapping[str, Any], overrides: Mapping[str, Any]) -> dict[str, Any]:
    """Return the saved RoPE settings, rewritten so that an override in the other spelling takes effect.

    transformers 5 keeps in `rope_parameters` what transformers 4 kept in `rope_scaling` and `rope_theta`.
    """
    old, new, wanted = saved.get("rope_scaling"), saved.get("rope_parameters"), overrides.get("rope_parameters")
    if isinstance(wanted, dict) and old:
        return {"rope_scaling": None, "rope_parameters": new or ({} if _FULL in wanted else old)}
    if not isinstance(new, dict):
        return {}
    by_kind = isinstance(new.get(_FULL), dict)  # The old keys then apply only to full-attention layers.
    kept = new[_FULL] if by_kind else new
    kept = {key: value for key, value in kept.items() if key in _UNSCALED or "rope_scaling" not in overrides}
    kept |= {key: overrides[key] for key in _UNSCALED if key in overrides}
    return {"rope_parameters": new | {_FULL: kept} if by_kind else kept}


def _correct_keys(
    overrides: Mapping[str, Any], saved: Any, config: Config, prefix: str
) -> tuple[dict[str, Any], list[str]]:
    """Return the overrides with each unknown key corrected or removed, and a message about each such key."""
    saved = saved if isinstance(saved, dict) else {}
    known = {*saved, *config.asked}
    of_text = config.sections[_TEXT].asked - config.asked if _TEXT in config.sections else set()
    corrected, moved, unknown_keys = {}, {}, []
    for key, value in overrides.items():
        if key in known and key not in of_text:
            corrected[key] = value
            if isinstance(value, dict) and key in config.sections:
                corrected[key], inner = _correct_keys(value, saved.get(key), config.sections[key], f"{prefix}{key}.")
                unknown_keys += inner
            continue
        meant = nearest(key, known | of_text)
        hint = f" (did you mean {f'{_TEXT}.' * (meant in of_text)}{meant}?)" if meant else ""
        unknown_keys.append(f"{prefix}{key}, which this model lacks{hint}")
        if meant in of_text:
            moved[meant] = value
        elif meant and meant not in overrides:
            corrected[meant] = value
    return corrected | ({_TEXT: moved | (corrected.get(_TEXT) or {})} if moved else {}), unknown_keys
