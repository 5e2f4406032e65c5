"""The ONNX graph of a BERT or RoBERTa encoder, written from its weights.

Many sentence encoders are published as weights alone, and torch's exporter is not in the base install. The graph uses
ONNX Runtime's fused operators, and has the inputs and the output of an exported one.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray
from onnx import NodeProto, TensorProto, helper, numpy_helper

from smallfirst.core.arrays import Floats

FUSED = "com.microsoft"
OPSETS = {"": 17, FUSED: 1}
IR_VERSION = 8
FIRST_WEIGHT = "embeddings.word_embeddings.weight"


class _Builder:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Floats]) -> None:
        self.config = config
        self.weights = weights
        # A checkpoint with a task's head puts a prefix such as "bert." before every name.
        self.prefix = next((name.removesuffix(FIRST_WEIGHT) for name in weights if name.endswith(FIRST_WEIGHT)), "")
        self.nodes: list[NodeProto] = []
        self.constants: dict[str, NDArray[Any]] = {}

    def weight(self, name: str) -> Floats:
        name = self.prefix + name
        if name not in self.weights:
            name = name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta")  # the first BERTs' names
        return self.weights[name].astype(np.float32, copy=False)

    def node(self, operator: str, *inputs: str | NDArray[Any], **attributes: Any) -> str:
        """Add an operator on earlier outputs and on constants, and return its output's name."""
        names = [value if isinstance(value, str) else self._constant(value) for value in inputs]
        output = f"{operator}_{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def _constant(self, array: NDArray[Any]) -> str:
        name = f"constant_{len(self.constants)}"
        self.constants[name] = array
        return name

    def add_and_normalise(self, hidden: str, residual: str, norm: str, *bias: Floats) -> str:
        scale = self.weight(f"{norm}.LayerNorm.weight")
        shift = self.weight(f"{norm}.LayerNorm.bias")
        epsilon = float(self.config["layer_norm_eps"])
        return self.node("SkipLayerNormalization", hidden, residual, scale, shift, *bias, domain=FUSED, epsilon=epsilon)


def _embeddings(graph: _Builder) -> str:
    first_position = 0 if graph.config["model_type"] == "bert" else graph.config["pad_token_id"] + 1
    by_position = graph.weight("embeddings.position_embeddings.weight")[first_position:]
    by_position = by_position + graph.weight("embeddings.token_type_embeddings.weight")[0]
    counts = graph.node("CumSum", "attention_mask", np.array(1))
    positions = graph.node("Gather", by_position, graph.node("Sub", counts, np.array(1)))
    words = graph.node("Gather", graph.weight(FIRST_WEIGHT), "input_ids")
    return graph.add_and_normalise(words, positions, "embeddings")


def _project_back(graph: _Builder, hidden: str, residual: str, name: str) -> str:
    projected = graph.node("MatMul", hidden, graph.weight(f"{name}.dense.weight").T)
    return graph.add_and_normalise(projected, residual, name, graph.weight(f"{name}.dense.bias"))


def _layer(graph: _Builder, hidden: str, lengths: str, name: str) -> str:
    parts = [f"{name}.attention.self.{part}" for part in ("query", "key", "value")]
    weight = np.concatenate([graph.weight(f"{part}.weight") for part in parts]).T
    bias = np.concatenate([graph.weight(f"{part}.bias") for part in parts])
    heads = graph.config["num_attention_heads"]
    attended = graph.node("Attention", hidden, weight, bias, lengths, domain=FUSED, num_heads=heads)
    hidden = _project_back(graph, attended, hidden, f"{name}.attention.output")
    widened = graph.node("MatMul", hidden, graph.weight(f"{name}.intermediate.dense.weight").T)
    activated = graph.node("BiasGelu", widened, graph.weight(f"{name}.intermediate.dense.bias"), domain=FUSED)
    return _project_back(graph, activated, hidden, f"{name}.output")


def bert_graph(config: Mapping[str, Any], weights: Mapping[str, Floats]) -> bytes:
    """A float32 model from `input_ids` and `attention_mask`, padded on the right, to `last_hidden_state`."""
    graph = _Builder(config, weights)
    lengths = graph.node("ReduceSum", "attention_mask", np.array([1]), keepdims=0)
    lengths = graph.node("Cast", lengths, to=TensorProto.INT32)
    hidden = _embeddings(graph)
    for index in range(config["num_hidden_layers"]):
        hidden = _layer(graph, hidden, lengths, f"encoder.layer.{index}")
    graph.nodes.append(helper.make_node("Identity", [hidden], ["last_hidden_state"]))

    shape = ["rows", "tokens"]
    inputs = [helper.make_tensor_value_info(name, TensorProto.INT64, shape) for name in ("input_ids", "attention_mask")]
    output = helper.make_tensor_value_info("last_hidden_state", TensorProto.FLOAT, [*shape, config["hidden_size"]])
    model = helper.make_model(
        helper.make_graph(graph.nodes, "encoder", inputs, [output]),
        opset_imports=[helper.make_opsetid(domain, version) for domain, version in OPSETS.items()],
        ir_version=IR_VERSION,
    )
    # Added last and one by one, since each of the helpers copies all that it is given.
    for name, array in graph.constants.items():
        model.graph.initializer.append(numpy_helper.from_array(array, name))
    return bytes(model.SerializeToString())
