"""Resolves the names in pickles of formats 1 and 2 that no longer exist in the package."""

import pkgutil
import sys
from collections.abc import Sequence
from functools import partial
from importlib.abc import Loader, MetaPathFinder
from importlib.machinery import ModuleSpec
from types import ModuleType
from typing import Any

_PACKAGE = "torchmetrics_pad."
_LEGACY = "core.serialization.legacy_pickles"

# Maps a module and a name in a pickle to the object that replaces it, relative to the package.
ALIASES = {
    "adapter": {},
    "adapter.state": {"MergeStack": f"{_LEGACY}:LegacyStateReducer"},
    "adapter.view": {"KeyView": "core.metric_view:MetricView"},
    "graph": {},
    "graph.expression": {
        "Axis": "ir.expr:Axis",
        "Op": "ir.expr:Op",
        "_interned": "ir.expr:intern_node",
    },
    "graph.functions": {"Problem": "ir.ops:Problem"},
    "graph.sample": {"Input": "ir.placeholders:InputSpec", "Quantile": "ir.placeholders:Quantile"},
    "lightning.media": {"MediaLog": "lightning.pickling:LegacyObject"},
    "lightning.passes": {"Pass": "lightning.pickling:LegacyObject"},
    "lightning.resuming": {
        "Resuming": "lightning.pickling:LegacyObject",
        "Unfinished": "lightning.resume:PartialEpoch",
    },
    "metrics": {},
    "metrics.definition": {
        "Traced": f"{_LEGACY}:convert_custom_score",
        "built_in": f"{_LEGACY}:convert_built_in_score",
    },
    "metrics.estimates": {
        "Groups": "core.partition_config:GroupConfig",
        "Resampling": "core.partition_config:ResamplingConfig",
    },
    "metrics.logged_key": {"LoggedKey": "core.metric_view:MetricView"},
    "metrics.recipe": {"Entry": f"{_LEGACY}:ScoreEntryRecord", "Recipe": f"{_LEGACY}:Record"},
    "metrics.score": {"_bound_score": "core.serialization.pickling:resolve_score"},
    "metrics.single": {"FormulaMetric": "core.score_metric:FormulaMetric"},
    "metrics.stateful": {"MergeStack": f"{_LEGACY}:LegacyStateReducer"},
    "metrics.suite": {"Suite": "core.suite:Suite"},
    "metrics.tracker": {"_best_of_each": "core.tracker:find_best_values"},
    "reporting.snapshot": {"Facts": f"{_LEGACY}:Record"},
    "scores.ranks": {
        name: f"scores.order_statistics:{name}"
        for name in (
            "MedianAbsoluteError",
            "SpearmanCorrCoef",
            "median_absolute_error",
            "spearman_corrcoef",
        )
    },
    "state": {},
    "state.options": {"Options": f"{_LEGACY}:Record"},
}


def _resolve_alias(module_name: str, name: str) -> Any:
    target = ALIASES[module_name.removeprefix(_PACKAGE)].get(name)
    if target is None:
        raise AttributeError(f"module {module_name!r} has no attribute {name!r}")
    return pkgutil.resolve_name(_PACKAGE + target)


class _AliasImporter(MetaPathFinder, Loader):
    """Creates a removed module when a pickle imports it."""

    def find_spec(
        self, fullname: str, path: Sequence[str] | None, target: ModuleType | None = None
    ) -> ModuleSpec | None:
        is_alias = fullname.startswith(_PACKAGE) and fullname.removeprefix(_PACKAGE) in ALIASES
        return ModuleSpec(fullname, self, is_package=True) if is_alias else None

    def exec_module(self, module: ModuleType) -> None:
        vars(module)["__getattr__"] = partial(_resolve_alias, module.__name__)


def install_aliases() -> None:
    """Make `ALIASES` importable. Its modules that still exist must have been imported."""
    importer = _AliasImporter()
    for name in ALIASES:
        if (module := sys.modules.get(_PACKAGE + name)) is not None:
            importer.exec_module(module)
    sys.meta_path.append(importer)
