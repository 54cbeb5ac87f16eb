"""The comparison of TorchMetrics' regression classes with ours, as docs/migrating.md states it."""

import ast
import re

import numpy as np
import pytest
import torch
from torchmetrics import regression

import torchmetrics_pad as tp
from tests.utils.helpers import assert_close
from tests.utils.processes import ROOT

ROW_COUNT, OUTPUT_COUNT, MEMBER_COUNT = 40, 3, 5
TOLERANCE = 1e-6  # Some classes of TorchMetrics use float32 or an epsilon for any input.
# The shape of the inputs and the constructor's options for each column of the table.
COLUMNS = [
    ((ROW_COUNT,), {}),
    ((ROW_COUNT, 1), {}),
    ((ROW_COUNT, OUTPUT_COUNT), {}),
    ((ROW_COUNT, OUTPUT_COUNT), {"num_outputs": OUTPUT_COUNT}),
    ((ROW_COUNT, 4, OUTPUT_COUNT), {}),
]

pytestmark = pytest.mark.filterwarnings(
    "ignore:Metric `.*` will save all targets", "ignore:The use of `x.T`"
)


@pytest.fixture(autouse=True)
def use_float64_states():
    """Make TorchMetrics accumulate in float64, so that rounding is not reported as a difference."""
    previous_dtype = torch.get_default_dtype()
    torch.set_default_dtype(torch.float64)
    yield
    torch.set_default_dtype(previous_dtype)


def read_table():
    """Map the name of each class in the table to its required options and its cells."""
    page = (ROOT / "docs" / "migrating.md").read_text(encoding="utf-8")
    section = page.partition("### The regression classes\n")[2].partition("\n#")[0]
    rows = re.findall(r"^\| `(\w+)\((.*?)\)` \| (.*) \|$", section, re.MULTILINE)
    return {name: (parse_options(options), cells.split(" | ")) for name, options, cells in rows}


def parse_options(text):
    keywords = ast.parse(f"metric({text})", mode="eval").body.keywords
    return {keyword.arg: ast.literal_eval(keyword.value) for keyword in keywords}


def create_inputs(name, shape):
    rng = np.random.default_rng(0)
    target = rng.gamma(2, 1, shape) * np.linspace(1, 2, shape[-1])
    if name == "ContinuousRankedProbabilityScore":
        preds = target[..., None] * rng.lognormal(0.2, 0.5, (*shape, MEMBER_COUNT))
    else:
        preds = target * rng.lognormal(0.2, 0.5, shape)
    return torch.tensor(preds), torch.tensor(target)


def compute_epoch(cls, inputs, **options):
    metric = cls(**options)
    for batch in zip(*(tensor.split(25) for tensor in inputs), strict=True):
        metric.update(*batch)
    return metric.compute()


def describe_difference(name, inputs, options):
    """Return the first word of the table's cell, and TorchMetrics' result if it has one."""
    try:
        expected = compute_epoch(getattr(regression, name), inputs, **options)
    except (ValueError, RuntimeError, IndexError):
        return "n/a", None
    actual = compute_epoch(getattr(tp, name), inputs, **options)
    if actual.shape != expected.shape:
        return "Shape", expected
    is_close = torch.allclose(actual, expected.double(), rtol=TOLERANCE, atol=0)
    return "Same" if is_close else "Value", expected


def test_table_lists_every_regression_class():
    assert sorted(read_table()) == sorted(regression.__all__)


@pytest.mark.parametrize("name", regression.__all__)
def test_table_states_every_difference_and_its_options_remove_it(name):
    required_options, cells = read_table()[name]
    for cell, (shape, options) in zip(cells, COLUMNS, strict=True):
        inputs, options = create_inputs(name, shape), required_options | options
        difference, expected = describe_difference(name, inputs, options)
        assert re.match(r"[\w/]+", cell.lstrip("*"))[0] == difference, (shape, options)
        if remedy := re.search(r"`(.*)`", cell):
            options |= parse_options(remedy[1])
            assert_close(compute_epoch(getattr(tp, name), inputs, **options), expected, TOLERANCE)


def test_cosine_similarity_is_torchmetrics_sum_divided_by_the_row_count():
    inputs = create_inputs("CosineSimilarity", (ROW_COUNT, OUTPUT_COUNT))
    expected = compute_epoch(regression.CosineSimilarity, inputs) / ROW_COUNT
    assert_close(compute_epoch(tp.CosineSimilarity, inputs), expected, TOLERANCE)


def test_concordance_differs_only_in_the_divisor_of_the_variances():
    preds, target = create_inputs("ConcordanceCorrCoef", (ROW_COUNT,))
    # Dividing the variances by n − 1 is equivalent to shrinking the bias by this factor.
    shrinkage = 1 - (1 - 1 / ROW_COUNT) ** 0.5
    actual = compute_epoch(
        tp.ConcordanceCorrCoef, (preds - (preds - target).mean() * shrinkage, target)
    )
    assert_close(actual, compute_epoch(regression.ConcordanceCorrCoef, (preds, target)))


def test_explained_variance_of_flattened_sequences_equals_torchmetrics():
    inputs = create_inputs("ExplainedVariance", (ROW_COUNT, 4, OUTPUT_COUNT))
    actual = compute_epoch(tp.ExplainedVariance, [tensor.flatten(1) for tensor in inputs])
    assert_close(actual, compute_epoch(regression.ExplainedVariance, inputs))


@pytest.mark.filterwarnings("ignore:More independent regressions")
@pytest.mark.parametrize(
    ("name", "options", "preds", "target", "torchmetrics_value", "expected"),
    [
        ("KLDivergence", {}, [[1], [2]], [[3], [4]], 0, np.nan),
        ("KLDivergence", {"log_prob": True}, [[0, 0]], [[1, 1]], -2, 0),
        ("MeanAbsolutePercentageError", {}, [1.17e-6, 2], [0, 2], 0.5, 0),
        ("NormalizedRootMeanSquaredError", {}, [-1, -3], [-2, -2], -0.5, 0.5),
        ("R2Score", {}, [1, 3], [2, 2], 0, np.nan),
        ("ExplainedVariance", {}, [2, 2], [2, 2], 1, np.nan),
        ("R2Score", {"adjusted": 5}, [1, 3], [0, 4], 0.75, np.nan),
        ("CriticalSuccessIndex", {"threshold": 9}, [1, 3], [0, 4], 0, np.nan),
    ],
)
def test_edge_case_differs_as_documented(
    name, options, preds, target, torchmetrics_value, expected
):
    inputs = [torch.tensor(values, dtype=torch.float64) for values in (preds, target)]
    assert_close(compute_epoch(getattr(regression, name), inputs, **options), torchmetrics_value)
    assert_close(compute_epoch(getattr(tp, name), inputs, **options), expected)


@pytest.mark.parametrize(
    ("call", "replacement"),
    [
        (lambda: tp.MeanSquaredError(squared=False), "use `RootMeanSquaredError`"),
        (lambda: tp.R2Score(multioutput="raw_values"), 'reduction="none"'),
        (lambda: tp.ExplainedVariance(multioutput="variance_weighted"), "`output_weights`"),
        (lambda: tp.CriticalSuccessIndex(threshold=1, keep_sequence_dim=1), "as `dim`"),
        (lambda: tp.KendallRankCorrCoef(variant="c"), "scipy.stats.kendalltau"),
        (lambda: tp.KendallRankCorrCoef(t_test=True), "`Bootstrap`"),
        (lambda: tp.KendallRankCorrCoef(alternative="less"), "`Bootstrap`"),
        (lambda: tp.TweedieDevianceScore(1), "Pass `power=`"),
        (lambda: tp.functional.mean_squared_error([1.0], [2.0], squared=False), "RootMeanSquared"),
        (lambda: tp.functional.mean_squared_error([1.0], [2.0], num_outputs=1), "infers it"),
        (lambda: tp.functional.r2_score([1.0], [2.0], multioutput="raw_values"), "RobustR2Score"),
        (lambda: tp.MinkowskiDistance(p=2)([1.0], targets=[2.0]), "Use `target`"),
        (lambda: tp.KLDivergence()(p=[[1.0, 2.0]], q=[[2.0, 1.0]]), "`preds` and `target`"),
    ],
)
def test_keyword_of_torchmetrics_raises_with_its_replacement(call, replacement):
    with pytest.raises(TypeError, match=replacement):
        call()


def test_documented_replacements_give_torchmetrics_results():
    inputs = create_inputs("", (ROW_COUNT, OUTPUT_COUNT))
    weighted = {"multioutput": "variance_weighted"}
    for name, options, cls, replacement in [
        ("MeanSquaredError", {"squared": False}, tp.RootMeanSquaredError, {"reduction": "pooled"}),
        ("R2Score", {"multioutput": "raw_values"}, tp.R2Score, {"reduction": "none"}),
        ("R2Score", weighted, tp.RobustR2Score, {}),
        ("ExplainedVariance", weighted, tp.ExplainedVariance, {"output_weights": inputs[1].var(0)}),
    ]:
        expected = compute_epoch(getattr(regression, name), inputs, **options)
        assert_close(compute_epoch(cls, inputs, **replacement), expected)
    sequences = [tensor.view(5, 8, OUTPUT_COUNT) for tensor in inputs]
    assert_close(
        compute_epoch(tp.CriticalSuccessIndex, sequences, threshold=2, dim=1, reduction="none"),
        compute_epoch(regression.CriticalSuccessIndex, sequences, threshold=2, keep_sequence_dim=1),
        TOLERANCE,
    )
