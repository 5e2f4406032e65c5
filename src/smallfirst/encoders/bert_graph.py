"""The ONNX graph of a BERT, RoBERTa or MPNet encoder, written from its weights.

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
WEIGHT_STEPS = 63  # with more, a CPU without VNNI overflows its 16-bit sums, and gives other vectors
INPUT_STEPS = 127
FARTHEST = 128  # tokens, beyond which MPNet tells no distances apart


class _Builder:
    def __init__(self, config: Mapping[str, Any], weights: Mapping[str, Floats], int8: bool) -> None:
        self.config = config
        self.int8 = int8
        self.is_mpnet = config["model_type"] == "mpnet"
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

    def product(self, hidden: str, weight: Floats) -> str:
        """At int8 each token has a scale of its own. ONNX Runtime's quantizer shares one across the batch."""
        if not self.int8:
            return self.node("MatMul", hidden, weight)
        steps = np.maximum(np.abs(weight).max(axis=0), 1e-12) / WEIGHT_STEPS
        rounded = np.rint(weight / steps).astype(np.int8)
        largest = self.node("ReduceMax", self.node("Abs", hidden), axes=[-1])
        step, zero = np.array(1 / INPUT_STEPS, dtype=np.float32), np.array(INPUT_STEPS + 1, dtype=np.uint8)
        quantized = self.node("QuantizeLinear", self.node("Div", hidden, largest), step, zero)
        product = self.node("MatMulIntegerToFloat", quantized, rounded, step, steps, zero, domain=FUSED)
        return self.node("Mul", product, largest)

    def add_and_normalise(self, hidden: str, residual: str, norm: str, *bias: Floats) -> str:
        scale = self.weight(f"{norm}.LayerNorm.weight")
        shift = self.weight(f"{norm}.LayerNorm.bias")
        epsilon = float(self.config["layer_norm_eps"])
        return self.node("SkipLayerNormalization", hidden, residual, scale, shift, *bias, domain=FUSED, epsilon=epsilon)


def _embeddings(graph: _Builder) -> str:
    first_position = 0 if graph.config["model_type"] == "bert" else graph.config["pad_token_id"] + 1
    by_position = graph.weight("embeddings.position_embeddings.weight")[first_position:]
    if not graph.is_mpnet:
        by_position = by_position + graph.weight("embeddings.token_type_embeddings.weight")[0]
    counts = graph.node("CumSum", "attention_mask", np.array(1))
    positions = graph.node("Gather", by_position, graph.node("Sub", counts, np.array(1)))
    words = graph.node("Gather", graph.weight(FIRST_WEIGHT), "input_ids")
    return graph.add_and_normalise(words, positions, "embeddings")


def _distance_bias(graph: _Builder) -> str:
    """MPNet adds a weight to each attention score, by the bucket of the distance between its two tokens."""
    table = graph.weight("encoder.relative_attention_bias.weight")
    half, reach = len(table) // 2, graph.config["max_position_embeddings"]
    exact = half // 2
    offsets = np.arange(-reach, reach + 1)
    far = exact + np.log(np.maximum(abs(offsets), 1) / exact) / np.log(FARTHEST / exact) * (half - exact)
    buckets = half * (offsets > 0) + np.where(abs(offsets) < exact, abs(offsets), np.minimum(far + 1e-9, half - 1))
    length = graph.node("Gather", graph.node("Shape", "input_ids"), np.array(1))
    places = graph.node("Range", np.array(0), length, np.array(1))
    apart = graph.node(
        "Sub", graph.node("Add", places, np.array(reach)), graph.node("Unsqueeze", places, np.array([1]))
    )
    return graph.node("Gather", table[buckets.astype(np.int64)].T[None].copy(), apart, axis=2)


def _project_back(graph: _Builder, hidden: str, residual: str, dense: str, norm: str) -> str:
    projected = graph.product(hidden, graph.weight(f"{dense}.weight").T)
    return graph.add_and_normalise(projected, residual, norm, graph.weight(f"{dense}.bias"))


def _attention(graph: _Builder, hidden: str, lengths: str, distances: str, name: str) -> str:
    names = ("attn.q", "attn.k", "attn.v") if graph.is_mpnet else ("self.query", "self.key", "self.value")
    weight = np.concatenate([graph.weight(f"{name}.{part}.weight") for part in names]).T
    bias = np.concatenate([graph.weight(f"{name}.{part}.bias") for part in names])
    settings = {"domain": FUSED, "num_heads": graph.config["num_attention_heads"]}
    if graph.int8:
        parts = [f"{name}.{part}" for part in names]
        graph.nodes.append(helper.make_node("Split", [graph.product(hidden, weight)], parts, axis=-1))
        attended = graph.node("MultiHeadAttention", *parts, bias, lengths, distances, **settings)
    else:
        attended = graph.node("Attention", hidden, weight, bias, lengths, "", distances, **settings)
    if graph.is_mpnet:
        return _project_back(graph, attended, hidden, f"{name}.attn.o", name)
    return _project_back(graph, attended, hidden, f"{name}.output.dense", f"{name}.output")


def _feed_forward(graph: _Builder, hidden: str, name: str) -> str:
    widened = graph.product(hidden, graph.weight(f"{name}.intermediate.dense.weight").T)
    activated = graph.node("BiasGelu", widened, graph.weight(f"{name}.intermediate.dense.bias"), domain=FUSED)
    return _project_back(graph, activated, hidden, f"{name}.output.dense", f"{name}.output")


def bert_graph(config: Mapping[str, Any], weights: Mapping[str, Floats], int8: bool = False) -> bytes:
    """A model from `input_ids` and `attention_mask`, padded on the right, to `last_hidden_state`."""
    graph = _Builder(config, weights, int8)
    lengths = graph.node("ReduceSum", "attention_mask", np.array([1]), keepdims=0)
    lengths = graph.node("Cast", lengths, to=TensorProto.INT32)
    distances = _distance_bias(graph) if graph.is_mpnet else ""
    hidden = _embeddings(graph)
    for index in range(config["num_hidden_layers"]):
        hidden = _attention(graph, hidden, lengths, distances, f"encoder.layer.{index}.attention")
        hidden = _feed_forward(graph, hidden, f"encoder.layer.{index}")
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
