"""`lighten` and `unlighten` on models whose learned numbers are attributes."""

import json

import numpy as np
import onnx
import pytest
from onnx import helper, numpy_helper
from skl2onnx import to_onnx
from sklearn import ensemble, linear_model, svm

from support import tool
from support.kit import parse
from support.rounding import plain_session

RNG = np.random.default_rng(0)
X = RNG.standard_normal((400, 300), np.float32)
FEW = {"n_estimators": 5, "random_state": 0}


def fitted(estimator, y: np.ndarray) -> onnx.ModelProto:
    return to_onnx(estimator.fit(X, y), X[:1], options={"zipmap": False} if y.dtype == int else {})


def single(op: str, domain: str = "ai.onnx.ml", columns: int = 300, **attributes):
    text = f"(float[N,300] X) => (float[N,{columns}] y) {{ y = {domain}.{op}(X) }}"
    model = parse(21, text, domain)
    model.opset_import[1].version = 5 if domain == "ai.onnx.ml" else 1
    model.graph.node[0].attribute.extend(helper.make_attribute(*x) for x in attributes.items())
    return model


def stumps(count: int = 300) -> onnx.ModelProto:
    numbers, ones = list(range(count)), [1] * count
    return single(
        "TreeEnsemble",
        columns=1,
        n_targets=1,
        tree_roots=numbers,
        nodes_featureids=numbers,
        nodes_modes=numpy_helper.from_array(np.zeros(count, np.uint8)),
        nodes_splits=numpy_helper.from_array(X[0]),
        nodes_truenodeids=numbers,
        nodes_trueleafs=ones,
        nodes_falsenodeids=[count + number for number in numbers],
        nodes_falseleafs=ones,
        leaf_targetids=[0] * 2 * count,
        leaf_weights=numpy_helper.from_array(X[1:3].ravel()),
    )


MODELS = {
    "forest": lambda: fitted(ensemble.RandomForestRegressor(**FEW), X[:, 0]),
    "classes": lambda: fitted(ensemble.RandomForestClassifier(**FEW), RNG.integers(3, size=400)),
    "two classes": lambda: fitted(ensemble.ExtraTreesClassifier(**FEW), RNG.integers(2, size=400)),
    "linear": lambda: fitted(linear_model.LogisticRegression(), RNG.integers(3, size=400)),
    "support vectors": lambda: fitted(svm.SVR(), X[:, 0]),
    "version 5": stumps,
}


def lightened(model: onnx.ModelProto) -> tuple[onnx.ModelProto, dict]:
    report = tool.report("lighten", tool.save(model, "m.onnx"), "-o", "light.onnx")
    onnx.checker.check_model("light.onnx", full_check=True)
    return onnx.load("light.onnx"), report


@pytest.mark.parametrize("name", MODELS)
def test_attributes_go_and_are_made_up_again(name):
    model = MODELS[name]()
    light, report = lightened(model)
    assert light.graph.ByteSize() < 1500 < model.ByteSize() / 2
    assert report["attributes"] > 0 and report["removed_bytes"] > 3000
    assert json.loads(light.metadata_props[-1].value)["version"] == 2

    back = tool.apply(light, "unlighten")
    assert back == tool.apply(light, "unlighten") != tool.apply(light, "unlighten", "--seed", 1)
    assert back.ByteSize() == pytest.approx(model.ByteSize(), rel=0.3)
    got, want = (plain_session(m).run(None, {"X": X})[-1] for m in (back, model))
    assert got.shape == want.shape and np.isfinite(got).all()
    assert got.std() > 0 and not np.allclose(got, want)


def test_list_whose_length_is_checked_becomes_zeros_and_what_stays_is_counted():
    model = single("LabelEncoder", keys_floats=X[0].tolist(), values_floats=X[1].tolist())
    assert not any(any(x.floats) for x in lightened(model)[0].graph.node[0].attribute)
    table = numpy_helper.from_array(X[2])
    model = single("Tokens", "vendor", table=table, words=["word"] * 500, ids=range(200))
    light, report = lightened(model)
    assert X[2].tobytes() not in light.SerializeToString()
    assert (report["removed_bytes"], report["kept_bytes"]) == (1200 - 4, 4 + 2000 + 1600)


@pytest.mark.parametrize(
    ("change", "cause"),
    [({"shape": [2**40]}, "limit"), ({"result": "ghost"}, "ghost"), ({"name": "ghost"}, "ghost")],
)
def test_damaged_list_of_attributes(change, cause):
    light, _ = lightened(stumps())
    listed = json.loads(light.metadata_props[-1].value)
    listed["attributes"][0] |= change
    light.metadata_props[-1].value = json.dumps(listed)
    assert cause in tool.refusal(light, "unlighten")
