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
    ]:
        with pytest.raises(kiln.InputError, match=cause):
            call()
