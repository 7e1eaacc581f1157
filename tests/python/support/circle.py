"""Converts models to Circle, reads them with Circle's own schema, and runs them in two runtimes."""

import collections
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import onert
import onnx
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from circle_schema import circle

from support.rounding import plain_session
from support.tool import SOURCE, run

Arrays = Sequence[np.ndarray]

RESULT = Path("output.circle")


def names_of(enum: type) -> dict[int, str]:
    return {code: name for name, code in vars(enum).items() if name.isupper()}


OPERATORS = names_of(circle.BuiltinOperator.BuiltinOperator)
TYPES = names_of(circle.TensorType.TensorType)


@dataclass
class Converted:
    """A Circle file, and what the command said as it wrote it."""

    path: Path
    message: str

    def model(self) -> Any:
        root = circle.Model.Model.GetRootAs(self.path.read_bytes())
        return circle.Model.ModelT.InitFromObj(root)

    def graph(self) -> Any:
        return self.model().subgraphs[0]

    def nodes(self) -> list[tuple[str, list[Any], list[Any]]]:
        """The name, the input tensors and the output tensors of each operator."""
        model = self.model()
        graph = model.subgraphs[0]
        return [
            (
                OPERATORS[model.operatorCodes[op.opcodeIndex].builtinCode],
                [graph.tensors[index] for index in op.inputs],
                [graph.tensors[index] for index in op.outputs],
            )
            for op in graph.operators
        ]

    def operators(self) -> collections.Counter[str]:
        return collections.Counter(name for name, *_ in self.nodes())

    def onert(self, inputs: Arrays) -> Arrays:
        session = onert.infer.session(str(self.path))
        return [output.copy() for output in session.infer(list(inputs))]

    def interpreter(self, delegate: bool = True, **options: Any) -> Interpreter:
        """LiteRT reads Circle once it has TFLite's identifier. Its delegate is XNNPACK."""
        data = self.path.read_bytes()
        plain = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
        return Interpreter(
            model_content=data[:4] + b"TFL3" + data[8:],
            experimental_op_resolver_type=OpResolverType.AUTO if delegate else plain,
            num_threads=1,
            **options,
        )

    def litert(self, inputs: Arrays, delegate: bool = True) -> Arrays:
        interpreter = self.interpreter(delegate)
        interpreter.allocate_tensors()
        for detail, array in zip(interpreter.get_input_details(), inputs, strict=True):
            interpreter.set_tensor(detail["index"], array)
        interpreter.invoke()
        return [interpreter.get_tensor(out["index"]) for out in interpreter.get_output_details()]

    def results(self, inputs: Arrays) -> dict[str, Arrays]:
        """From each runtime, but for one that the command said would lack a kernel."""
        results = {}
        if "LiteRT has no kernel" not in self.message:
            results["LiteRT"] = self.litert(inputs, delegate=False)
            results["XNNPACK"] = self.litert(inputs)
        # The Python binding of onert takes neither scalars nor unsigned bytes.
        feedable = all(x.ndim and x.dtype != np.uint8 for x in inputs)
        if "onert has no kernel" not in self.message and feedable:
            results["onert"] = self.onert(inputs)
        assert results, self.message
        return results

    def check(
        self, inputs: Arrays, expected: Arrays, tolerance: float = 1e-4, floor: float = 0
    ) -> set[str]:
        """Asserts the results to `tolerance` of their magnitude, or of `floor` if that is more.
        Gives the runtimes that ran."""
        results = self.results(inputs)
        for runtime, outputs in results.items():
            for got, want in zip(outputs, expected, strict=True):
                assert (got.shape, got.dtype) == (want.shape, want.dtype), runtime
                if want.dtype.kind != "f":
                    np.testing.assert_array_equal(got, want, err_msg=runtime)
                    continue
                slack = tolerance * np.abs(want[np.isfinite(want)]).max(initial=floor)
                np.testing.assert_allclose(got, want, rtol=0, atol=slack, err_msg=runtime)
        return set(results)


EVERYWHERE = {"LiteRT", "XNNPACK", "onert"}


def convert(model: onnx.ModelProto | Path, *flags: object, command: str = "convert") -> Converted:
    if not isinstance(model, Path):
        SOURCE.write_bytes(model.SerializeToString())
    done = run(command, model if isinstance(model, Path) else SOURCE, "-o", RESULT, *flags)
    assert "was stopped" not in done.stdout + done.stderr, "some rules undo each other"
    return Converted(RESULT, done.stdout + done.stderr)


def refusal(model: onnx.ModelProto, *flags: object) -> str:
    """The message with which the model is refused, with nothing written."""
    SOURCE.write_bytes(model.SerializeToString())
    before = set(Path().iterdir())
    message = run("convert", SOURCE, "-o", "refused.circle", *flags, status=1).stderr
    assert set(Path().iterdir()) == before
    return message


def random_inputs(model: onnx.ModelProto) -> list[np.ndarray]:
    """Integers lie in -3..2, so that they can index an axis of 3 from either end."""
    rng, inputs = np.random.default_rng(0), []
    for value in model.graph.input:
        tensor = value.type.tensor_type
        shape = [dim.dim_value for dim in tensor.shape.dim]
        dtype = onnx.helper.tensor_dtype_to_np_dtype(tensor.elem_type)
        numbers = rng.normal(0, 2, shape) if dtype.kind == "f" else rng.integers(-3, 3, shape)
        inputs.append(np.asarray(numbers >= 0 if dtype.kind == "b" else numbers).astype(dtype))
    return inputs


def reference(model: onnx.ModelProto, inputs: Arrays) -> Arrays:
    """What ONNX Runtime computes, operator by operator."""
    feeds = {value.name: x for value, x in zip(model.graph.input, inputs, strict=True)}
    return plain_session(model, threads=1).run(None, feeds)
