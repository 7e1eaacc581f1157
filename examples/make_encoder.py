#!/usr/bin/env python3
"""Write encoder.onnx and encoder.npz beside this file.

The model is a two-layer transformer encoder with seeded random weights. LayerNorm, Gelu and
attention are spelled out, as an exporter writes them at opset 14.
"""

from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

VOCABULARY, POSITIONS, WIDTH, HEADS, LAYERS = 256, 128, 48, 4, 2


class Encoder:
    def __init__(self) -> None:
        self.rng = np.random.default_rng(0)
        self.nodes: list[onnx.NodeProto] = []
        self.weights: list[TensorProto] = []
        self.scope = ""

    def op(self, kind: str, *inputs: str, **attributes: Any) -> str:
        name = f"/{self.scope}/{kind}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(kind, inputs, [f"{name}_output"], name, **attributes))
        return f"{name}_output"

    def constant(self, value: Any, dtype: type = np.float32) -> str:
        return self.op("Constant", value=numpy_helper.from_array(np.array(value, dtype)))

    def integers(self, *values: int) -> str:
        return self.constant(values, np.int64)

    def weight(self, name: str, *shape: int, mean: float = 0, deviation: float = 0.1) -> str:
        values = self.rng.normal(mean, deviation, shape).astype(np.float32)
        self.weights.append(numpy_helper.from_array(values, f"{self.scope}.{name}"))
        return self.weights[-1].name

    def size(self, x: str, axis: int) -> str:
        size = self.op("Gather", self.op("Shape", x), self.constant(axis, np.int64))
        return self.op("Unsqueeze", size, self.integers(0))

    def reshape(self, x: str, *tail: int) -> str:
        shape = self.op("Concat", self.size(x, 0), self.size(x, 1), self.integers(*tail), axis=0)
        return self.op("Reshape", x, shape)

    def linear(self, name: str, x: str, rows: int = WIDTH, columns: int = WIDTH) -> str:
        matrix = self.weight(f"{name}.weight", rows, columns, deviation=rows**-0.5)
        return self.op("Add", self.weight(f"{name}.bias", columns), self.op("MatMul", x, matrix))

    def layer_norm(self, x: str) -> str:
        op = self.op
        centred = op("Sub", x, op("ReduceMean", x, axes=[-1]))
        variance = op("ReduceMean", op("Pow", centred, self.constant(2)), axes=[-1])
        x = op("Div", centred, op("Sqrt", op("Add", variance, self.constant(1e-5))))
        x = op("Mul", x, self.weight("norm.weight", WIDTH, mean=1))
        return op("Add", x, self.weight("norm.bias", WIDTH))

    def embeddings(self) -> str:
        op = self.op
        tokens = op("Gather", self.weight("tokens", VOCABULARY, WIDTH), "input_ids")
        table = self.weight("positions", POSITIONS, WIDTH)
        positions = op("Slice", table, self.integers(0), self.size("input_ids", 1))
        return self.layer_norm(op("Add", tokens, positions))

    def mask(self) -> str:
        op = self.op
        keep = op("Unsqueeze", "attention_mask", self.integers(1, 2))
        hidden = op("Sub", self.constant(1), op("Cast", keep, to=TensorProto.FLOAT))
        return op("Mul", hidden, self.constant(np.finfo(np.float32).min))

    def attention(self, x: str, mask: str) -> str:
        op, depth = self.op, WIDTH // HEADS
        query, key, value = (
            op("Transpose", self.reshape(self.linear(name, x), HEADS, depth), perm=perm)
            for name, perm in (("q", [0, 2, 1, 3]), ("k", [0, 2, 3, 1]), ("v", [0, 2, 1, 3]))
        )
        scores = op("Div", op("MatMul", query, key), self.constant(depth**0.5))
        context = op("MatMul", op("Softmax", op("Add", scores, mask), axis=-1), value)
        context = self.reshape(op("Transpose", context, perm=[0, 2, 1, 3]), WIDTH)
        return self.layer_norm(op("Add", self.linear("out", context), x))

    def feed_forward(self, x: str) -> str:
        op = self.op
        h = self.linear("up", x, WIDTH, 2 * WIDTH)
        gate = op("Add", op("Erf", op("Div", h, self.constant(2**0.5))), self.constant(1))
        h = op("Mul", op("Mul", h, gate), self.constant(0.5))
        return self.layer_norm(op("Add", self.linear("down", h, 2 * WIDTH, WIDTH), x))

    def build(self) -> onnx.ModelProto:
        self.scope = "embeddings"
        x, mask = self.embeddings(), self.mask()
        for layer in range(LAYERS):
            self.scope = f"layer.{layer}.attention"
            x = self.attention(x, mask)
            self.scope = f"layer.{layer}.mlp"
            x = self.feed_forward(x)
        self.nodes[-1].output[0] = "hidden"
        inputs = [
            helper.make_tensor_value_info(name, TensorProto.INT64, ["batch", "sequence"])
            for name in ("input_ids", "attention_mask")
        ]
        shape: list[str | int] = ["batch", "sequence", WIDTH]
        output = helper.make_tensor_value_info("hidden", TensorProto.FLOAT, shape)
        graph = helper.make_graph(self.nodes, "encoder", inputs, [output], self.weights)
        return helper.make_model(graph, ir_version=7, opset_imports=[helper.make_opsetid("", 14)])


def main() -> None:
    folder = Path(__file__).parent
    model = Encoder().build()
    onnx.checker.check_model(model, full_check=True)
    onnx.save(model, folder / "encoder.onnx")
    mask = (np.arange(24) < np.array([[24], [17], [9], [3]])).astype(np.int64)
    tokens = np.random.default_rng(1).integers(1, VOCABULARY, mask.shape) * mask
    np.savez(folder / "encoder.npz", input_ids=tokens, attention_mask=mask)


if __name__ == "__main__":
    main()
