"""Seeded ONNX graphs, whose operators have awkward shapes and meet in many layouts."""

import math

import numpy as np
from onnx_models import GraphBuilder


class RandomGraph:
    """Each step appends operators to a chain whose last tensor has four axes."""

    def __init__(self, seed):
        self.rng, self.graph = np.random.default_rng(seed), GraphBuilder()
        self.shape = [
            self.pick(1, 1, 2),
            self.pick(3, 8, 32, 48),
            self.pick(7, 12, 17),
            self.pick(6, 19),
        ]
        self.tensor = self.graph.add_input("x", self.shape)

    def pick(self, *choices):
        return choices[self.rng.integers(len(choices))]

    def create_weights(self, *shape, depth=1):
        return (self.rng.standard_normal(shape) / math.sqrt(depth)).astype("float32")

    def _apply_window(self, size, stride, dilation, pads):
        spans = [extent + pads[i] + pads[i + 2] for i, extent in enumerate(self.shape[2:])]
        self.shape[2:] = [(each - (size - 1) * dilation - 1) // stride + 1 for each in spans]

    def add_convolution(self, size=None, stride=None, dilation=None, group=None, width=None):
        channel_count = self.shape[1]
        size, stride = size or self.pick(1, 3, 5), stride or self.pick(1, 2)
        dilation = dilation or self.pick(1, 1, 2)
        group = group or self.pick(1, channel_count, math.gcd(channel_count, 4))
        width = width or (
            group * self.pick(1, 2) if group == channel_count else group * self.pick(5, 8, 20)
        )
        reach = (size - 1) * dilation
        pads = [reach // 2, reach // 2 + self.pick(0, 1), reach - reach // 2, reach - reach // 2]
        depth = channel_count // group
        weights = self.create_weights(width, depth, size, size, depth=depth * size * size)
        attributes = {"strides": [stride] * 2, "dilations": [dilation] * 2, "pads": pads}
        bias = self.create_weights(width)
        self.tensor = self.graph.Conv(self.tensor, weights, bias, group=group, **attributes)
        self.shape[1] = width
        self._apply_window(size, stride, dilation, pads)

    def add_winograd_convolution(self):
        self.add_convolution(1, 1, 1, 1, 32)
        self.add_convolution(3, 1, 1, 1, self.pick(32, 40, 64))

    def add_pooling(self):
        pool = self.pick(self.graph.MaxPool, self.graph.AveragePool)
        self.tensor = pool(self.tensor, kernel_shape=[3, 3], strides=[2, 2], pads=[1] * 4)
        self._apply_window(3, 2, 1, [1] * 4)

    def add_activation(self):
        graph, x = self.graph, self.tensor
        self.tensor = self.pick(
            lambda: graph.Mul(x, graph.Sigmoid(x)),
            lambda: graph.Add(graph.Tanh(x), graph.Erf(x)),
            lambda: graph.Clip(x, np.float32(-1), np.float32(0.5)),
            lambda: graph.PRelu(x, self.create_weights(self.shape[1], 1, 1)),
            lambda: graph.Div(graph.HardSwish(x), np.float32(0.3)),
        )()

    def add_gate(self):
        axes = self.pick([2, 3], [1], [3], [0, 1, 2, 3])
        reduce = self.pick(self.graph.ReduceMean, self.graph.ReduceMax)
        self.tensor = self.graph.Mul(
            self.graph.Sigmoid(reduce(self.tensor, axes=axes)), self.tensor
        )

    def add_normalization(self):
        parameters = self.create_weights(2, self.shape[3])
        if self.shape[3] > 2 and self.pick(False, True):
            self.tensor = self.graph.LayerNormalization(self.tensor, *parameters)
        else:
            self.tensor = self.graph.Softmax(self.tensor, axis=self.pick(1, 2, -1))

    def add_transpose(self):
        order = [0, *map(int, 1 + self.rng.permutation(3))]
        self.tensor = self.graph.Transpose(self.tensor, perm=order)
        self.shape = [self.shape[axis] for axis in order]

    def add_reshape(self):
        batch, a, b, c = self.shape
        self.shape = self.pick([batch, a, 1, b * c], [batch, b, a, c], [1, batch * a, c, b])
        self.tensor = self.graph.Reshape(self.tensor, np.array(self.shape))

    def add_matmul(self):
        width = self.pick(5, 16, 48, 77)
        weights = self.create_weights(self.shape[3], width, depth=self.shape[3])
        self.tensor = self.graph.MatMul(self.tensor, weights)
        self.shape[3] = width

    def add_attention(self):
        graph, x = self.graph, self.tensor
        keys = graph.Mul(graph.Transpose(x, perm=[0, 1, 3, 2]), np.float32(1 / self.shape[3]))
        self.tensor = graph.MatMul(graph.Softmax(graph.MatMul(x, keys)), x)

    def add_concatenation(self):
        axis = self.pick(1, 2, 3)
        self.tensor = self.graph.Concat(self.tensor, self.graph.Relu(self.tensor), axis=axis)
        self.shape[axis] *= 2
        if self.pick(False, True):
            sizes = np.array([1, self.shape[axis] - 1])
            parts = self.graph.Split(self.tensor, sizes, axis=axis, output_count=2)
            self.tensor = self.graph.Sub(parts[1], parts[0])
            self.shape[axis] -= 1

    def add_padded_slice(self):
        padded = self.graph.Pad(self.tensor, np.array([0, 1, 0, 2, 0, 0, 3, 0]))
        bounds = np.array([[1], [1000], [2], [2]])
        self.tensor = self.graph.Slice(padded, *bounds)
        self.shape = [self.shape[0], self.shape[1] + 1, (self.shape[2] + 3) // 2, self.shape[3] + 2]


def write_random_graph(path, seed, step_count=5):
    builder = RandomGraph(seed)
    steps = [getattr(builder, name) for name in vars(RandomGraph) if name.startswith("add_")]
    steps[seed % len(steps)]()  # so that consecutive seeds cover every step
    outputs = [builder.tensor]
    for _ in range(step_count - 1):
        builder.pick(*steps)()
    return builder.graph.save(path, builder.tensor, *outputs[: seed % 2])
