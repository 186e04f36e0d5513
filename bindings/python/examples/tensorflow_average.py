"""Data-parallel TensorFlow, with gradients averaged over ranks: anyccl run -n 2 -- python tensorflow_average.py"""

import anyccl
import numpy as np
import tensorflow as tf

comm = anyccl.connect()


def mean_over_ranks(values: np.ndarray) -> np.ndarray:
    mean = np.empty_like(values)
    comm.all_reduce(values, mean, op="avg")
    return mean


def average(gradients: list[tf.Tensor]) -> list[tf.Tensor]:
    """In one call, since a graph may run separate ones in another order on each rank."""
    flat = tf.concat([tf.reshape(gradient, [-1]) for gradient in gradients], axis=0)
    mean = tf.numpy_function(mean_over_ranks, [flat], flat.dtype)
    parts = tf.split(mean, [gradient.shape.num_elements() for gradient in gradients])
    return [tf.reshape(part, gradient.shape) for part, gradient in zip(parts, gradients, strict=True)]


weights, bias = tf.Variable(tf.zeros(comm.size)), tf.Variable(0.0)


@tf.function
def step(inputs: tf.Tensor, targets: tf.Tensor) -> None:
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(tf.square(tf.linalg.matvec(inputs, weights) + bias - targets))
    for variable, gradient in zip([weights, bias], average(tape.gradient(loss, [weights, bias])), strict=True):
        variable.assign_sub(0.2 * gradient)


# Each rank sees only one of the features, so it can learn the others' weights from nowhere but their gradients.
for _ in range(200):
    feature = tf.random.normal([32, 1])
    step(feature * tf.one_hot(comm.rank, comm.size), feature[:, 0] * (comm.rank + 1) + 5)

print(f"rank {comm.rank} learned", [round(float(value), 2) for value in [*weights.numpy(), bias.numpy()]])
comm.close()
