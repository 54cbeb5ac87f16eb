"""Current pickles name nothing internal, and the names in earlier pickles can be resolved."""

import copy
import dataclasses
import importlib
import pickle
import pickletools
import re

import pytest
import torch
from torchmetrics import Metric

import torchmetrics_pad as tp
from tests.utils import saved_objects, saved_states
from tests.utils.helpers import assert_close
from torchmetrics_pad.core.serialization.pickle_aliases import ALIASES

# TorchMetrics sets these outside its constructor.
LATE_ATTRIBUTES = {"_forward_cache"}


class CountingMAE(tp.MeanAbsoluteError):
    """A user's subclass, with one attribute to pickle and one to leave out."""

    def __init__(self):
        super().__init__(3)
        self._call_count, self._transform = 7, lambda value: value

    def __getstate__(self):
        state = super().__getstate__()
        del state["_transform"]
        return state


def list_globals(obj):
    """Return the "module name" of every global in the pickle of `obj`."""
    opcodes = pickletools.genops(pickle.dumps(obj, protocol=2))
    return {argument for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}


def assert_no_internal_global(obj):
    names = {name for name in list_globals(obj) if name.startswith("torchmetrics_pad")}
    assert names == {"torchmetrics_pad _restore"}


def create_updated_metrics():
    metrics = []
    for metric, variant in saved_states.create_metrics().values():
        saved_states.update_with_batch(metric, saved_states.create_batch(variant, 0))
        metrics.append(metric)
    for metric, input_names in saved_objects.create_metrics().values():
        metric.update(**saved_objects.create_batch(0, input_names))
        metrics.append(metric)
    return metrics


@pytest.mark.filterwarnings("ignore:.*so the scores that depend on it are NaN")
def test_metric_and_snapshot_pickles_name_no_internal_class_or_attribute():
    base_attributes = vars(type("EmptyMetric", (Metric,), {"update": id, "compute": id})()).keys()
    for metric in create_updated_metrics():
        assert_no_internal_global(metric)
        assert_no_internal_global(metric.snapshot())
        private = {name for name in metric.__getstate__() if re.match("_[a-z]", name)}
        assert private <= base_attributes | LATE_ATTRIBUTES
        assert not {"spec", "state_store", "handle", "runtime"} & metric.__getstate__().keys()


def test_loss_and_score_pickles_name_no_internal_class():
    functions = saved_objects.create_functions()
    del functions["functional"]  # This plain function is pickled by its name.
    for function, _ in functions.values():
        assert_no_internal_global(function)


def test_container_and_callback_pickles_name_no_internal_class():
    assert_no_internal_global(
        saved_states.create_containers(saved_states.create_batch("default", 0))
    )
    _, callback = saved_objects.run_training(1, max_steps=2)
    assert_no_internal_global(callback)


@pytest.mark.parametrize("file_name", ["format_1.pt.gz", "format_2.pt.gz"])
def test_loaded_legacy_pickle_is_saved_in_the_current_format(file_name):
    containers = pickle.loads(saved_states.load_fixture(file_name)["holders"])
    assert_no_internal_global(containers)
    restored = pickle.loads(pickle.dumps(containers))
    assert_close(restored["running"].compute(), containers["running"].compute())


def test_subclass_pickle_keeps_its_class_and_attributes():
    metric = CountingMAE()
    metric.update(torch.ones(4, 3), torch.zeros(4, 3))
    restored = pickle.loads(pickle.dumps(metric))
    assert type(restored) is CountingMAE
    assert restored._call_count == 7
    assert_close(restored.compute(), 1)


def test_deepcopy_reuses_the_compiled_kernels():
    custom_metric = saved_objects.huber.metric(3)
    for metric in (custom_metric, tp.Stitched(custom_metric, 8)):
        assert copy.deepcopy(metric).compiled is metric.compiled


def test_snapshot_pickle_keeps_replaced_notes():
    snapshot = dataclasses.replace(tp.R2Score(3).snapshot(), notes=["A note."])
    assert pickle.loads(pickle.dumps(snapshot)).notes == ["A note."]


def test_every_alias_resolves():
    for module_name, aliases in ALIASES.items():
        module = importlib.import_module(f"torchmetrics_pad.{module_name}")
        assert all(callable(getattr(module, name)) for name in aliases)
        assert not hasattr(module, "UnknownName")


def test_unknown_type_tag_raises_an_upgrade_error():
    with pytest.raises(ValueError, match=r"'later type'.*Upgrade"):
        tp._restore("later type")
