import numpy as np
import pytest

import kiln

jax = pytest.importorskip("jax")
jnp = jax.numpy


@pytest.fixture(params=["cpu", "gpu"])
def x(request):
    if request.param == "gpu" and jax.default_backend() != "gpu":
        pytest.skip("no GPU")
    return jax.device_put(np.arange(300, dtype=np.float32), jax.devices(request.param)[0])


def test_a_call_works_eagerly_and_under_jit(kernels, x):
    def function(v):
        half, negated = kernels.half_and_negated(v + 1)
        scaled = kernels.affine(half, scale=3, bias=v[:150], to=jnp.float16)
        return scaled, kernels.total(negated)

    for scaled, total in (function(x), jax.jit(function)(x)):
        assert (scaled.dtype, scaled.devices()) == (jnp.float16, x.devices())
        assert np.array_equal(scaled, 4 * np.arange(150) + 3)
        assert total[0] == -45150


def test_constants_and_shapes_each_get_their_own_call(kernels, x):
    assert np.array_equal(kernels.affine(x, scale=5), 5 * x)
    assert np.array_equal(kernels.affine(x, scale=7), 7 * x)
    assert kernels.affine(x[:0]).shape == (0,)
    assert np.array_equal(jax.vmap(kernels.total)(x.reshape(3, 100))[:, 0], [4950, 14950, 24950])


def test_what_jax_cannot_do_is_refused(kernels, x):
    for call, cause in [
        (lambda: kernels.increment(x), "writes 'x'"),
        (lambda: kernels.affine(x, out=x), "no out="),
        (lambda: kernels.affine(x, to="f64"), "jax_enable_x64"),
        (lambda: kernels.affine(x, size=1), "no parameter 'size'"),
        (lambda: jax.jit(lambda s: kernels.affine(x, scale=s))(2.0), "a Python number"),
        (lambda: kiln.library.dropout(x), "'seed' is missing"),
        (lambda: kernels.affine(x.astype(jnp.float8_e8m0fnu)), "float8_e8m0fnu"),
        (lambda: kernels.affine(x, bias=np.ma.masked_less(np.asarray(x), 3)), "mask"),
    ]:
        with pytest.raises(kiln.InputError, match=cause):
            call()


def test_a_paired_kernel_has_a_gradient(x):
    def theirs(v, w, labels):
        h = v + 1
        y = h * jax.lax.rsqrt(jnp.mean(h * h, -1, keepdims=True) + 0.5) * w
        return -jnp.take_along_axis(jax.nn.log_softmax(y), labels[:, None], 1).mean()

    def ours(v, w, labels):
        y, _ = kiln.library.add_rms_norm(v, jnp.ones_like(v), w, eps=0.5)
        return kiln.library.cross_entropy(y, labels)

    arguments = (jnp.sin(x).reshape(6, 50), jnp.cos(x[:50]), jnp.arange(6) * 7)
    expected = jax.grad(theirs, (0, 1))(*arguments)
    for gradient in (jax.grad(ours, (0, 1)), jax.jit(jax.grad(ours, (0, 1)))):
        for found, wanted in zip(gradient(*arguments), expected, strict=True):
            np.testing.assert_allclose(found, wanted, rtol=1e-4, atol=1e-7)
    np.testing.assert_allclose(jax.grad(ours, 1)(*arguments), expected[1], rtol=1e-4, atol=1e-7)


def test_any_other_derivative_through_a_kernel_raises(kernels, x):
    def first(v):
        return jax.grad(lambda u: (kiln.library.softmax(u) * v).sum())(v).sum()

    for derivative, cause in [
        (lambda: jax.grad(lambda v: kernels.affine(v).sum())(x), "cannot be differentiated"),
        (lambda: jax.jvp(kiln.library.softmax, (x,), (x,)), "forward-mode"),
        (lambda: jax.grad(first)(x), "cannot be differentiated"),
        (lambda: jax.grad(lambda v: kiln.library.rope(x, v, v).sum())(x[:150]), "for 'cos'"),
    ]:
        with pytest.raises((ValueError, TypeError, kiln.InputError), match=cause):
            derivative()


def test_scales_may_be_powers_of_two():
    cpu = jax.devices("cpu")[0]
    a = np.ones((20, 64), jnp.float8_e4m3fn)
    scales = np.tile(np.array([0.5, 4]), (20, 1)).astype(jnp.float8_e8m0fnu)
    kiln.simulate("sm_120a")
    try:
        cases = [(a, scales)] + [jax.device_put((a, scales), cpu)] * (
            jax.default_backend() == "cpu"
        )
        for factor in cases:
            found = kiln.library.matmul_mx(*factor, *factor, to="f32")
            assert np.array_equal(found, np.full((20, 20), 32 * (0.25 + 16)))
    finally:
        kiln.simulate()
