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


def test_a_derivative_through_a_kernel_raises(kernels, x):
    for derivative in (
        lambda: jax.grad(lambda v: (kiln.library.softmax(v) * v).sum())(x),
        lambda: jax.jvp(kernels.affine, (x,), (x,)),
    ):
        with pytest.raises(ValueError, match="cannot be differentiated"):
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
