"""These tests compare models from both of torch's exporters with onnxruntime."""

import functools
import io
import os
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnx
import pytest
import torch
from architectures import DCN, DLRM, PlainTransformer, Transformer, TwoTowers, export
from graph_support import launches, reference

from hotrows import InvalidRequest
from hotrows_server._models.load.pipeline import PreparedModel
from support import QUICK

MODELS = {
    "dlrm": DLRM,
    "dcn": DCN,
    "towers": TwoTowers,
    "transformer": Transformer,
    "plain-transformer": PlainTransformer,
    **{f"dlrm-{pairs}": functools.partial(DLRM, pairs) for pairs in ("lists", "flat", "triu")},
}
MAIN, DLRMS = list(MODELS)[:4], [name for name in MODELS if "dlrm" in name]
# Each case has a model, whether to use the newer exporter, and an opset.
EXPORTS = [
    *((name, True, None) for name in MAIN),
    *((name, False, 14 if name == "transformer" else 13) for name in MODELS),
    *((name, False, opset) for name in MAIN for opset in (17, 20)),
]
if not QUICK:
    EXPORTS += [(name, True, 18) for name in MODELS] + [(name, False, 18) for name in MAIN]
TOLERANCES = {None: 1e-4, "float16": 0.01, "bfloat16": 0.08}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("exports")

    @functools.cache
    def made(name, dynamo, opset):
        torch.manual_seed(0)
        module, path = MODELS[name](), folder / f"{name}-{dynamo}-{opset}.onnx"
        inputs = module.inputs(np.random.default_rng(0), 3)
        return module, export(module, inputs, path, dynamo=dynamo, opset=opset)

    return made


def error(model, inputs, expected):
    """Return the largest difference."""
    results = list(model.run(inputs).values())
    assert [(r.shape, r.dtype) for r in results] == [(e.shape, e.dtype) for e in expected]
    return np.max([np.abs(r - e).max() for r, e in zip(results, expected, strict=True)])


@pytest.mark.parametrize(("name", "dynamo", "opset"), EXPORTS)
def test_results_match_onnxruntime(local, exported, name, dynamo, opset):
    module, path = exported(name, dynamo, opset)
    rng = np.random.default_rng(1)
    batches = [module.inputs(rng, batch) for batch in (1, 7, 7, 64)]
    expected = [reference(path, inputs) for inputs in batches]
    for dtype, tolerance in TOLERANCES.items():
        model = local.load_model(f"{name}.{dtype}", path, dtype=dtype)
        worst = np.max([error(model, *pair) for pair in zip(batches, expected, strict=True)])
        print(f"{name} in {dtype or 'float32'}: {worst:.1e} from onnxruntime")
        assert worst < tolerance, dtype


@pytest.mark.parametrize("name", MAIN)
def test_results_match_through_a_server(remote, exported, name):
    module, path = exported(name, True, None)
    inputs = module.inputs(np.random.default_rng(1), 5)
    assert error(remote.load_model(name, path), inputs, reference(path, inputs)) < 1e-4


@pytest.mark.skipif(QUICK, reason="HOTROWS_TEST_QUICK is set, and the node tests cover Attention")
def test_attention_as_one_op_matches_torch(local, exported):
    """The reference is torch, because onnxruntime rejects the masks that the exporter writes."""
    module, path = exported("transformer", True, 23)
    inputs = module.inputs(np.random.default_rng(1), 5)
    expected = module(*map(torch.from_numpy, inputs.values())).detach().numpy()
    assert error(local.load_model("attention", path), inputs, [expected]) < 1e-4


def test_an_embeddings_id_out_of_range_rejects_only_that_run(local, exported):
    module, path = exported("towers", False, 17)
    model, inputs = local.load_model("towers", path), module.inputs(np.random.default_rng(1), 2)
    with pytest.raises(InvalidRequest, match="country/Gather.*out of range for 20 rows"):
        model.run(inputs | {"country": np.array([0, 20])})
    assert error(model, inputs, reference(path, inputs)) < 1e-4


@pytest.mark.parametrize("export", [each for each in EXPORTS if each[0] in DLRMS], ids=str)
def test_dlrm_takes_few_kernels(device, exported, export):
    module, path = exported(*export)
    whole = onnx.load(path).SerializeToString()
    calls = launches(PreparedModel(whole), device, **module.inputs(np.random.default_rng(0), 4))
    # The kernels are five layers, the interaction, the gather of its pairs, two concats of two
    # parts each, and a sigmoid.
    kernels = [kernel for kernel, _ in calls]
    assert (kernels.count("matmul"), kernels.count("rows"), len(kernels)) == (6, 1, 12)


@pytest.fixture(scope="module")
def resnet():
    pytest.importorskip("huggingface_hub")
    return pytest.importorskip("examples.resnet")


@pytest.fixture(scope="module")
def weights(resnet):
    if path := os.environ.get("HOTROWS_TEST_RESNET"):
        return Path(path).resolve()
    try:
        return resnet.hf_hub_download(*resnet.WEIGHTS)
    except OSError as failure:
        pytest.skip(f"no weights for ResNet-18; set HOTROWS_TEST_RESNET ({type(failure).__name__})")


@pytest.fixture(scope="module")
def portrait():
    """Provide a photograph of Grace Hopper."""
    return pytest.importorskip("matplotlib.cbook").get_sample_data("grace_hopper.jpg", False)


@pytest.fixture(scope="module", params=["newer", "older"])
def resnet_file(request, resnet, weights, tmp_path_factory):
    module, path = resnet.pretrained(weights), tmp_path_factory.mktemp("resnet") / "resnet.onnx"
    if request.param == "newer":
        return resnet.export(module, path)
    # The export must keep the batch norms, so that loading has to fold them.
    options = {"do_constant_folding": False, "output_names": ["logits"]}
    images = {"images": np.zeros((1, 3, 224, 224), np.float32)}
    return export(module, images, path, dynamo=False, opset=13, **options)


BOW_TIE = 457  # The class that torch gives the portrait, with these weights.


def test_resnet_18_with_real_weights(local, resnet, resnet_file, portrait):
    image = resnet.pixels(portrait)
    inputs = {"images": np.stack([image, image[:, ::-1]])}
    expected = reference(resnet_file, inputs)
    for dtype, tolerance in {None: 1e-4, "float16": 0.1}.items():
        model = local.load_model(f"resnet.{dtype}", resnet_file, dtype=dtype)
        assert "BatchNormalization" not in model.info().ops
        worst = error(model, inputs, expected)
        print(f"ResNet-18 in {dtype or 'float32'}: {worst:.1e} from onnxruntime")
        assert worst < tolerance
        assert resnet.classify(model, image).argmax() == BOW_TIE


@pytest.mark.skipif(QUICK, reason="HOTROWS_TEST_QUICK is set, and its parts are tested above")
def test_the_example_classifies_a_picture(server, weights, portrait, tmp_path):
    (classes := tmp_path / "classes.txt").write_text("".join(f"class {n}\n" for n in range(1000)))
    options = ["--server", server.address, "--weights", weights, "--classes", classes]
    command = [sys.executable, "-m", "examples.resnet", portrait, *options]
    done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parents[2])
    assert done.returncode == 0, done.stderr
    assert not done.stderr
    assert done.stdout.splitlines()[-5].endswith(f"%  class {BOW_TIE}")


class Positions(torch.nn.Module):
    def forward(self, x):
        angles = torch.arange(x.shape[1])[:, None] * torch.exp(torch.arange(0, 8, 2) * -1.1)
        table = torch.zeros(x.shape[1], 8)
        table[:, 0::2], table[:, 1::2] = angles.sin(), angles.cos()
        y = torch.selu(x + table)
        y[:, 0] = x[:, -1]
        return y


@pytest.mark.filterwarnings("ignore")
def test_positions_and_slices_that_are_assigned_in_forward(local):
    options = {"input_names": ["x"], "dynamic_axes": {"x": {0: "batch", 1: "length"}}}
    file = io.BytesIO()
    torch.onnx.export(Positions(), (torch.zeros(2, 3, 8),), file, dynamo=False, **options)
    for dtype in (None, "float16"):
        model = local.load_model(str(dtype), file, dtype=dtype)
        for shape in ((1, 1, 8), (3, 50, 8)):
            x = np.random.default_rng(0).standard_normal(shape, np.float32)
            assert error(model, {"x": x}, [Positions()(torch.from_numpy(x)).numpy()]) < 1e-4
