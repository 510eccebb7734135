"""The workloads beside this file as a JAX user would write them: results, then each argument that changes."""

# mypy: allow-untyped-defs

import jax
import jax.numpy as jnp
from jax import nn


def _with_grads(f, primals, dy):
    y, pullback = jax.vjp(f, *primals)
    return y, *pullback(dy)


def _sgd(loss, parameters, lr):
    value, grads = jax.value_and_grad(loss)(parameters)
    return value, *(p - lr * g for p, g in zip(parameters, grads))


def _norm(x):
    return (x - x.mean(-1, keepdims=True)) * jax.lax.rsqrt(x.var(-1, keepdims=True) + 1e-5)


def _cross_entropy(logits, target):
    return -jnp.take_along_axis(nn.log_softmax(logits), target[:, None], 1).mean()


def bias_gelu(x, bias):
    return (nn.gelu(x + bias, approximate=False),)


def swiglu_grad(gate, up, dy):
    return _with_grads(lambda g, u: nn.silu(g) * u, (gate, up), dy)


def masked_softmax(scores, keep):
    return (nn.softmax(jnp.where(keep, scores * 0.125, -jnp.inf)),)


def layer_norm_grad(x, residual, weight, bias, dy):
    return _with_grads(lambda x, w, b: _norm(x + residual) * w + b, (x, weight, bias), dy)


def rms_norm(x, weight):
    return (x * jax.lax.rsqrt((x * x).mean(-1, keepdims=True) + 1e-6) * weight,)


def cross_entropy_grad(logits, target):
    return jax.value_and_grad(_cross_entropy)(logits, target)


def adamw(p, g, m, v, lr):
    m, v = 0.9 * m + 0.1 * g, 0.999 * v + 0.001 * g * g
    return p * (1 - lr * 0.01) - lr * m / (jnp.sqrt(v) + 1e-8), m, v


def rotary(x, cos, sin):
    low, high = jnp.split(x, 2, -1)
    return (x * cos + jnp.concatenate([-high, low], -1) * sin,)


def standardize_columns(x):
    return ((x - x.mean(0)) / (x.std(0, ddof=1) + 1e-5),)


def nearest_centroid(points, centroids):
    return (jnp.square(points[:, None] - centroids).sum(-1).argmin(1),)


def nbody_forces(position, mass):
    def energy(p):
        return -0.5 * (mass[:, None] * mass * jax.lax.rsqrt(jnp.square(p[:, None] - p).sum(-1) + 0.01)).sum()

    value, grad = jax.value_and_grad(energy)(position)
    return value, -grad


def mixture_grad(x, *parameters):
    def likelihood(logits, mean, log_scale):
        z = (x[:, None] - mean) * jnp.exp(-log_scale)
        return nn.logsumexp(nn.log_softmax(logits) - log_scale.sum(-1) - 0.5 * jnp.square(z).sum(-1), 1).mean()

    value, grads = jax.value_and_grad(likelihood, (0, 1, 2))(*parameters)
    return value, *grads


def option_greeks(spot, strike, years, sigma, rate):
    def cdf(x):
        return 0.5 * (1 + jax.lax.erf(x / 2**0.5))

    def price(spot, sigma):
        spread = sigma * jnp.sqrt(years)
        d1 = (jnp.log(spot / strike) + (rate + sigma * sigma / 2) * years) / spread
        return spot * cdf(d1) - strike * jnp.exp(-rate * years) * cdf(d1 - spread)

    return _with_grads(price, (spot, sigma), jnp.ones_like(spot))


def heat_steps(u):
    for _ in range(4):
        u = u[1:-1, 1:-1] + 0.2 * (u[2:, 1:-1] + u[:-2, 1:-1] + u[1:-1, 2:] + u[1:-1, :-2] - 4 * u[1:-1, 1:-1])
    return (u,)


def linear_relu(x, w, b):
    return (nn.relu(x @ w.T + b),)


def decode_ffn(x, gate, up, down):
    return (x + (nn.silu(x @ gate.T) * (x @ up.T)) @ down.T,)


def policy(x, w1, b1, w2, b2, w3, b3):
    return (jnp.tanh(jnp.tanh(x @ w1.T + b1) @ w2.T + b2) @ w3.T + b3,)


def mlp_step(x, y, w1, b1, w2, b2, lr):
    return _sgd(lambda p: _cross_entropy(nn.relu(x @ p[0] + p[1]) @ p[2] + p[3], y), (w1, b1, w2, b2), lr)


def dqn_step(state, action, reward, next_state, done, w1, w2, target_w1, target_w2, lr):
    goal = reward + 0.99 * jnp.where(done, 0.0, (nn.relu(next_state @ target_w1) @ target_w2).max(1))

    def loss(p):
        error = jnp.abs(jnp.take_along_axis(nn.relu(state @ p[0]) @ p[1], action[:, None], 1)[:, 0] - goal)
        return jnp.where(error < 1, 0.5 * error * error, error - 0.5).mean()

    return _sgd(loss, (w1, w2), lr)


def _attend(q, k, v):
    length = q.shape[-2]
    scores = q @ k.swapaxes(-1, -2) / q.shape[-1] ** 0.5
    return nn.softmax(jnp.where(jnp.tri(length, dtype=bool), scores, -jnp.inf)) @ v


def causal_attention(q, k, v):
    return (_attend(q, k, v),)


def softcap_attention(q, k, v, slope):
    position = jnp.arange(q.shape[1], dtype=jnp.float32)
    scores = 30 * jnp.tanh(q @ k.swapaxes(-1, -2) / (8 * 30))
    return (nn.softmax(scores - 0.01 * jnp.abs(slope) * jnp.abs(position[:, None] - position)) @ v,)


def transformer_grad(x, qkv, out, up, down, dy):
    def block(x, qkv, out, up, down):
        q, k, v = (_norm(x) @ qkv.T).reshape(*x.shape[:2], 3, 4, -1).transpose(2, 0, 3, 1, 4)
        h = x + _attend(q, k, v).swapaxes(1, 2).reshape(x.shape) @ out.T
        return h + nn.gelu(_norm(h) @ up.T, approximate=False) @ down.T

    return _with_grads(block, (x, qkv, out, up, down), dy)


def conv_block(x, w1, b1, w2, b2):
    for w, b in ((w1, b1), (w2, b2)):
        x = nn.relu(jax.lax.conv(x, w, (1, 1), "SAME") + b[:, None, None])
    return (jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID"),)


def lstm_cell(x, h, c, w_x, w_h, bias):
    i, f, g, o = jnp.split(x @ w_x.T + bias + h @ w_h.T, 4, 1)
    c = nn.sigmoid(f) * c + nn.sigmoid(i) * jnp.tanh(g)
    return nn.sigmoid(o) * jnp.tanh(c), c


def group_norm_grad(x, weight, bias, dy):
    def layer(x, w, b):
        return nn.silu(_norm(x.reshape(len(x), 32, -1)).reshape(x.shape) * w[:, None, None] + b[:, None, None])

    return _with_grads(layer, (x, weight, bias), dy)


def embedding_bag_grad(tokens, table, dy):
    return _with_grads(lambda table: table[tokens].mean(1), (table,), dy)


def depthwise_conv_grad(x, w, dy):
    def layer(x, w):
        return jax.lax.conv_general_dilated(x, w, (1, 1), "SAME", feature_group_count=len(w))

    return _with_grads(layer, (x, w), dy)


def covariance_update(transition, covariance, noise):
    return (transition @ covariance @ transition.mT + jnp.diag(noise),)


def bf16_linear(x, w, b):
    return (nn.gelu(x @ w.T + b, approximate=False),)


def kmeans_step(points, centroids):
    nearest = (jnp.square(centroids).sum(1) - 2 * points @ centroids.T).argmin(1)
    totals = jax.ops.segment_sum(points, nearest, len(centroids))
    counts = jax.ops.segment_sum(jnp.ones_like(points[:, 0]), nearest, len(centroids))
    return (totals / jnp.maximum(counts, 1)[:, None],)


def logistic_step(x, y, w, lr):
    def loss(p):
        logits = x @ p[0]
        return (nn.softplus(logits) - y * logits).mean() + 1e-3 * jnp.square(p[0]).sum()

    return _sgd(loss, (w,), lr)


def wave_step(now, before, speed):
    u = jnp.pad(now, 1)
    around = u[2:, 1:-1, 1:-1] + u[:-2, 1:-1, 1:-1] + u[1:-1, 2:, 1:-1] + u[1:-1, :-2, 1:-1]
    around = around + u[1:-1, 1:-1, 2:] + u[1:-1, 1:-1, :-2]
    return (2 * now - before + 0.1 * speed * (around - 6 * now),)


def grouped_decode(q, keys, values):
    return ((nn.softmax(q.reshape(8, 4, 128) @ keys.mT / 128**0.5) @ values).ravel(),)
