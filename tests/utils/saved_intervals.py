"""Updates the confidence intervals in fixtures, which earlier releases computed differently."""


def replace_bounds(saved, reference):
    """Return the result `saved` with the interval bounds of `reference`, for the same rows."""
    if not isinstance(saved, dict):
        return saved
    is_bound = {key: key.rpartition("_")[2] in ("low", "high") for key in saved}
    return {key: reference[key] if is_bound[key] else value for key, value in saved.items()}


def replace_summary_bounds(saved, reference):
    """Replace a summary's intervals, add the notes on NaN bounds, and clear total differences."""
    summary = dict(saved)
    if "intervals" in saved:
        summary["intervals"] = reference["intervals"]
        added_notes = [note for note in reference["notes"] if "no interval" in note.lower()]
        if "notes" in saved:
            summary["notes"] = added_notes + saved["notes"]
    if "each" in saved.get("groups", ()):
        per_group = {}
        for name, group in saved["groups"]["each"].items():
            per_group[name] = group | {"difference": _clear_totals(group["difference"])}
            if "intervals" in group:
                per_group[name]["intervals"] = reference["groups"]["each"][name]["intervals"]
        summary["groups"] = saved["groups"] | {"each": per_group}
    return summary


def _clear_totals(values):
    if not isinstance(values, dict):
        return values
    totals = ("tp", "fp", "fn", "tn", "energy_true_wh", "energy_pred_wh", "energy_error_wh")
    return {key: None if key in totals else _clear_totals(value) for key, value in values.items()}
