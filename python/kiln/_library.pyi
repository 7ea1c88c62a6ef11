"""The library's kernels, for editors and type checkers. `help` reads its texts from here too.

A tensor is any framework's, so it has no narrower type than `Any`.
"""

from collections.abc import Callable
from typing import Any, Concatenate, Generic, ParamSpec

from kiln._core import Kernel
from kiln._module import Module

_P = ParamSpec("_P")

class _Typed(Kernel, Generic[_P]):
    def __call__(self, *args: _P.args, **kwargs: _P.kwargs) -> Any: ...

def _kernel(function: Callable[Concatenate[Any, _P], Any]) -> _Typed[_P]: ...

class Library(Module):
    @_kernel
    def add(self, x: Any, y: Any, *, out: Any = None) -> Any:
        """`x + y`, with broadcasting and promotion."""

    @_kernel
    def add_matmul(
        self, total: Any, a: Any, b: Any, *, alpha: float = 1.0, beta: float = 1.0, out: Any = None
    ) -> Any:
        """Makes `total` into `beta * total + alpha * a @ b`, in place, as `addmm_` does."""

    @_kernel
    def add_rms_norm(
        self,
        x: Any,
        residual: Any,
        weight: Any,
        *,
        eps: float = 1e-06,
        offset: float = 0,
        out: Any = None,
    ) -> Any:
        """The RMS norm of `x + residual` times `offset + weight`, and that sum."""

    @_kernel
    def add_rms_norm_backward(
        self,
        grad: Any,
        x: Any,
        residual: Any,
        weight: Any,
        *,
        eps: float = 1e-06,
        offset: float = 0,
        grad1: Any = None,
        out1: Any = None,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_residual: bool = True,
        want_weight: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `residual` and `weight` in `add_rms_norm`, from `grad`, that of its
        result.
        """

    @_kernel
    def append_to_cache(
        self,
        q: Any,
        k: Any,
        v: Any,
        k_cache: Any,
        v_cache: Any,
        page_table: Any,
        lengths: Any,
        query_starts: Any,
        *,
        cos: Any = None,
        sin: Any = None,
        interleaved: bool = False,
        k_scale: Any = None,
        v_scale: Any = None,
        out: Any = None,
    ) -> Any:
        """Writes new tokens to the cache that `attention_paged` reads, and gives q. With `cos` and
        `sin`, of [positions, pairs], it rotates q and k first.
        """

    @_kernel
    def argmax(self, x: Any, *, axis: int = -1, keepdim: bool = False, out: Any = None) -> Any:
        """The i64 index of the greatest element along `axis`. The first NaN wins, or else the first
        of equals.
        """

    @_kernel
    def attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        causal: bool = False,
        align_end: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi: Any = None,
        sinks: Any = None,
        query_starts: Any = None,
        key_starts: Any = None,
        lse: bool = False,
        reach_left: int | None = None,
        reach_right: int | None = None,
        blocks: Any = None,
        patterns: Any = None,
        out: Any = None,
    ) -> Any:
        """Scaled dot-product attention of [batch, heads, length, size], or with `query_starts`, of
        packed [tokens, heads, size].

        The head count of k and v divides that of q, and a head size is at most 512. `window`,
        `reach_left` and `reach_right` limit the keys that a query sees. With `lse`, it also gives
        the log of each softmax's denominator.
        """

    @_kernel
    def attention_backward(
        self,
        grad: Any,
        q: Any,
        k: Any,
        v: Any,
        out: Any,
        lse: Any,
        *,
        causal: bool = False,
        align_end: bool = False,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi: Any = None,
        query_starts: Any = None,
        key_starts: Any = None,
        deterministic: bool = False,
        reach_left: int | None = None,
        reach_right: int | None = None,
        blocks: Any = None,
        patterns: Any = None,
    ) -> Any:
        """The gradients of q, k and v, from that of the result, and the `out` and `lse` of
        `attention`.

        Unless `deterministic`, the gradient of q may be summed in no fixed order.
        """

    @_kernel
    def attention_decode(
        self,
        q: Any,
        k: Any,
        v: Any,
        page_table: Any,
        lengths: Any,
        *,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi: Any = None,
        sinks: Any = None,
        out: Any = None,
    ) -> Any:
        """Attention of a few new tokens, q[batch, heads, tokens, size], over a paged cache.

        k and v are [pages, heads, page size, size]. `page_table[b][i]` is the i-th page of sequence
        b, and `lengths[b]` counts its keys, with the new tokens.
        """

    @_kernel
    def attention_paged(
        self,
        q: Any,
        k: Any,
        v: Any,
        page_table: Any,
        lengths: Any,
        query_starts: Any,
        *,
        causal: bool = True,
        scale: float | None = None,
        window: int | None = None,
        softcap: float | None = None,
        alibi: Any = None,
        sinks: Any = None,
        k_scale: Any = None,
        v_scale: Any = None,
        lse: bool = False,
        out: Any = None,
    ) -> Any:
        """Attention of q[tokens, heads, size] over a paged cache, for any mix of prompts and single
        tokens.

        k and v are [pages, heads, page size, size], and may hold fp8. `query_starts` says where
        each sequence starts in q, and `lengths` counts its keys, with the new tokens.
        """

    @_kernel
    def attention_plain(
        self, q: Any, k: Any, v: Any, *, causal: bool = False, out: Any = None
    ) -> Any:
        """`attention` as one plain loop that the compiler schedules, for head sizes up to 256."""

    @_kernel
    def avg_pool2d(
        self,
        x: Any,
        *,
        kernel_size: int = 2,
        stride: int | None = None,
        padding: int = 0,
        ceil_mode: bool = False,
        out: Any = None,
    ) -> Any:
        """The means of square windows over the last two axes. Padding counts, and the default
        stride is `kernel_size`.
        """

    @_kernel
    def cast(self, x: Any, *, to: Any = "f32", saturate: bool = False, out: Any = None) -> Any:
        """`x` as the dtype `to`. With `saturate`, an overflow of fp8 gives the greatest finite
        value.
        """

    @_kernel
    def causal_conv1d(
        self,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        silu: bool = False,
        initial_state: Any = None,
        starts: Any = None,
        final_state: bool = False,
        out: Any = None,
    ) -> Any:
        """Convolves each channel of x[batch, length, channels] with its row of weight[channels,
        width], over past tokens.

        A state is the last inputs, as [sequences, channels, width - 1]. `starts` packs sequences.
        """

    @_kernel
    def causal_conv1d_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        grad1: Any = None,
        bias: Any = None,
        silu: bool = False,
        initial_state: Any = None,
        starts: Any = None,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        want_initial_state: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight`, `bias` and `initial_state` in `causal_conv1d`, from
        `grad`, that of its result.
        """

    @_kernel
    def causal_conv1d_step(
        self,
        x: Any,
        weight: Any,
        state: Any,
        *,
        bias: Any = None,
        silu: bool = False,
        indices: Any = None,
        out: Any = None,
    ) -> Any:
        """One token of `causal_conv1d`. It updates `state` in place; `indices` says which state
        each sequence has.
        """

    @_kernel
    def compress_sparse(self, w: Any, *, prune: bool = False, out: Any = None) -> Any:
        """The `kept` values and `positions` of a 2:4 sparse matrix, for `sparse_matmul`. `prune`
        keeps the two largest of each four.
        """

    @_kernel
    def conv(
        self,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        groups: int = 1,
        channels_last: bool = False,
        stride: int = 1,
        stride_h: int | None = None,
        stride_d: int | None = None,
        padding: int = 0,
        padding_h: int | None = None,
        padding_d: int | None = None,
        dilation: int = 1,
        dilation_h: int | None = None,
        dilation_d: int | None = None,
        out: Any = None,
    ) -> Any:
        """PyTorch's `conv1d`, `conv2d` or `conv3d`, by the rank of x.

        A setting holds for all axes, unless its `_h` or `_d` form gives the height or depth its
        own. With `channels_last`, the channel axis of x, `weight` and the result is the last.
        """

    @_kernel
    def conv_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        groups: int = 1,
        channels_last: bool = False,
        stride: int = 1,
        stride_h: int | None = None,
        stride_d: int | None = None,
        padding: int = 0,
        padding_h: int | None = None,
        padding_d: int | None = None,
        dilation: int = 1,
        dilation_h: int | None = None,
        dilation_d: int | None = None,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight` and `bias` in `conv`, from `grad`, that of its result."""

    @_kernel
    def conv_transpose(
        self,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        groups: int = 1,
        channels_last: bool = False,
        stride: int = 1,
        stride_h: int | None = None,
        stride_d: int | None = None,
        padding: int = 0,
        padding_h: int | None = None,
        padding_d: int | None = None,
        dilation: int = 1,
        dilation_h: int | None = None,
        dilation_d: int | None = None,
        output_padding: int = 0,
        output_padding_h: int | None = None,
        output_padding_d: int | None = None,
        out: Any = None,
    ) -> Any:
        """PyTorch's `conv_transpose1d`, `2d` or `3d`, with the settings of `conv`."""

    @_kernel
    def conv_transpose_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        groups: int = 1,
        channels_last: bool = False,
        stride: int = 1,
        stride_h: int | None = None,
        stride_d: int | None = None,
        padding: int = 0,
        padding_h: int | None = None,
        padding_d: int | None = None,
        dilation: int = 1,
        dilation_h: int | None = None,
        dilation_d: int | None = None,
        output_padding: int = 0,
        output_padding_h: int | None = None,
        output_padding_d: int | None = None,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight` and `bias` in `conv_transpose`, from `grad`, that of its
        result.
        """

    @_kernel
    def copy(self, x: Any, *, out: Any = None) -> Any:
        """A row-major copy of `x`."""

    @_kernel
    def cross_entropy(
        self,
        logits: Any,
        target: Any,
        *,
        ignore_index: int = -100,
        reduce: bool = True,
        upcast: bool = False,
        label_smoothing: float = 0,
        softcap: float | None = None,
        z_loss: float = 0,
        out: Any = None,
    ) -> Any:
        """The mean cross entropy of logits[rows, classes] and their targets, or with `reduce=False`
        each row's.

        `softcap` bounds the logits by tanh first, `z_loss` weighs the square of their log-sum-exp,
        and `upcast` gives f32 for 16-bit logits.
        """

    @_kernel
    def cross_entropy_backward(
        self,
        grad: Any,
        logits: Any,
        target: Any,
        *,
        ignore_index: int = -100,
        reduce: bool = True,
        upcast: bool = False,
        label_smoothing: float = 0,
        softcap: float | None = None,
        z_loss: float = 0,
        with_outputs: bool = False,
        want_logits: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `logits` in `cross_entropy`, from `grad`, that of its result."""

    @_kernel
    def cross_entropy_lse(
        self,
        logits: Any,
        target: Any,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0,
        softcap: float | None = None,
        z_loss: float = 0,
        out: Any = None,
    ) -> Any:
        """Each row's cross entropy and log-sum-exp, in f32 or f64."""

    @_kernel
    def cross_entropy_lse_backward(
        self,
        grad: Any,
        logits: Any,
        target: Any,
        *,
        ignore_index: int = -100,
        label_smoothing: float = 0,
        softcap: float | None = None,
        z_loss: float = 0,
        grad1: Any = None,
        out1: Any = None,
        with_outputs: bool = False,
        want_logits: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `logits` in `cross_entropy_lse`, from `grad`, that of its result."""

    @_kernel
    def cumsum(self, x: Any, *, axis: int = -1, out: Any = None) -> Any:
        """The running sum along `axis`. Integers and bools give i64."""

    @_kernel
    def dequantize_fp8(
        self,
        q: Any,
        scale: Any,
        *,
        block_rows: int = 0,
        block_columns: int = 0,
        dtype: Any = "bf16",
        out: Any = None,
    ) -> Any:
        """The reverse of `quantize_fp8`: q times the scale of its block."""

    @_kernel
    def dropout(self, x: Any, seed: int = ..., *, p: float = 0.5, out: Any = None) -> Any:
        """Zeroes each element with probability `p`, and scales the rest by 1 / (1 - p). With no
        `seed`, one is drawn from the framework's generator.
        """

    @_kernel
    def dyt(self, x: Any, alpha: Any, gamma: Any, *, beta: Any = None, out: Any = None) -> Any:
        """Dynamic tanh: `tanh(alpha * x) * gamma + beta`."""

    @_kernel
    def dyt_backward(
        self,
        grad: Any,
        x: Any,
        alpha: Any,
        gamma: Any,
        *,
        beta: Any = None,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_alpha: bool = True,
        want_gamma: bool = True,
        want_beta: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `alpha`, `gamma` and `beta` in `dyt`, from `grad`, that of its
        result.
        """

    @_kernel
    def embedding(self, indices: Any, weight: Any, *, out: Any = None) -> Any:
        """The rows of `weight` that `indices` name. An index out of range is an error."""

    @_kernel
    def gated_delta_rule(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        *,
        initial_state: Any = None,
        starts: Any = None,
        scale: float | None = None,
        normalize: bool = False,
        final_state: bool = False,
        out: Any = None,
    ) -> Any:
        """The gated delta rule, as in flash-linear-attention, of [batch, length, heads, size].

        `g` is the log of the decay. `starts` packs sequences, and with `final_state` it also gives
        each one's last state.
        """

    @_kernel
    def gated_delta_rule_backward(
        self,
        grad: Any,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        *,
        grad1: Any = None,
        initial_state: Any = None,
        starts: Any = None,
        scale: float | None = None,
        normalize: bool = False,
        want_q: bool = True,
        want_k: bool = True,
        want_v: bool = True,
        want_g: bool = True,
        want_beta: bool = True,
        want_initial_state: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `q`, `k`, `v`, `g`, `beta` and `initial_state` in `gated_delta_rule`,
        from `grad`, that of its result.
        """

    @_kernel
    def gated_delta_rule_step(
        self,
        q: Any,
        k: Any,
        v: Any,
        g: Any,
        beta: Any,
        state: Any,
        *,
        indices: Any = None,
        scale: float | None = None,
        normalize: bool = False,
        out: Any = None,
    ) -> Any:
        """One token of `gated_delta_rule`. It updates `state` in place; `indices` says which state
        each sequence has.
        """

    @_kernel
    def gated_rms_norm(
        self,
        x: Any,
        gate: Any,
        weight: Any,
        *,
        eps: float = 1e-06,
        gate_first: bool = False,
        out: Any = None,
    ) -> Any:
        """The RMS norm of x times `silu(gate)`, or with `gate_first` the norm of that product."""

    @_kernel
    def gated_rms_norm_backward(
        self,
        grad: Any,
        x: Any,
        gate: Any,
        weight: Any,
        *,
        eps: float = 1e-06,
        gate_first: bool = False,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_gate: bool = True,
        want_weight: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `gate` and `weight` in `gated_rms_norm`, from `grad`, that of its
        result.
        """

    @_kernel
    def geglu(self, gate: Any, up: Any, *, approximate: bool = True, out: Any = None) -> Any:
        """`gelu(gate) * up`, with GELU in its tanh form."""

    @_kernel
    def geglu_backward(
        self,
        grad: Any,
        gate: Any,
        up: Any,
        *,
        approximate: bool = True,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_gate: bool = True,
        want_up: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `gate` and `up` in `geglu`, from `grad`, that of its result."""

    @_kernel
    def gelu(self, x: Any, *, approximate: bool = False, out: Any = None) -> Any:
        """The GELU of `x`; `approximate` takes the tanh form."""

    @_kernel
    def gelu_backward(
        self,
        grad: Any,
        x: Any,
        *,
        approximate: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `x` in `gelu`, from `grad`, that of its result."""

    @_kernel
    def gemv(self, a: Any, x: Any, *, out: Any = None) -> Any:
        """The product of the matrix `a` and the vector `x`."""

    @_kernel
    def glu(self, gate: Any, up: Any, *, out: Any = None) -> Any:
        """`sigmoid(gate) * up`."""

    @_kernel
    def glu_backward(
        self,
        grad: Any,
        gate: Any,
        up: Any,
        *,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_gate: bool = True,
        want_up: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `gate` and `up` in `glu`, from `grad`, that of its result."""

    @_kernel
    def group_norm(
        self,
        x: Any,
        weight: Any,
        bias: Any,
        *,
        groups: int = 1,
        eps: float = 1e-05,
        out: Any = None,
    ) -> Any:
        """Normalises each of `groups` groups of the channels of x[batch, channels, ...]."""

    @_kernel
    def group_norm_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        groups: int = 1,
        eps: float = 1e-05,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight` and `bias` in `group_norm`, from `grad`, that of its
        result.
        """

    @_kernel
    def grouped_int4_matmul(
        self,
        x: Any,
        packed: Any,
        scales: Any,
        ends: Any,
        *,
        zeros: Any = None,
        group_size: int = 128,
        out: Any = None,
    ) -> Any:
        """`int4_matmul` for groups of rows, as in `grouped_matmul`, each with its own weights."""

    @_kernel
    def grouped_matmul(self, a: Any, b: Any, ends: Any, *, out: Any = None) -> Any:
        """Multiplies rows `ends[g - 1]` to `ends[g]` of a[M, K] by b[g], of b[G, K, N]. Rows after
        the last end become zero.
        """

    @_kernel
    def grouped_matmul_backward(
        self,
        grad: Any,
        a: Any,
        b: Any,
        ends: Any,
        *,
        want_a: bool = True,
        want_b: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of a and b, for packed groups of rows."""

    @_kernel
    def grouped_scaled_matmul(
        self,
        a: Any,
        b: Any,
        a_scale: Any,
        b_scale: Any,
        ends: Any,
        *,
        dtype: Any = "bf16",
        out: Any = None,
    ) -> Any:
        """`scaled_matmul` for groups of rows, as in `grouped_matmul`. Each row of a has its own
        scales, and each group its own b and `b_scale`.
        """

    @_kernel
    def grpo_loss(
        self,
        logits: Any,
        tokens: Any,
        advantages: Any,
        *,
        old_logp: Any = None,
        ref_logp: Any = None,
        mask: Any = None,
        temperature: float = 0.9,
        beta: float = 0.04,
        eps_low: float = 0.2,
        eps_high: float = 0.4,
        cap: float | None = None,
        tau_positive: float | None = None,
        tau_negative: float | None = None,
        out: Any = None,
    ) -> Any:
        """Each token's GRPO loss, as in Liger, from logits[sequences, tokens, vocabulary]; also its
        log-probability and its row's log-sum-exp. `cap` chooses CISPO, and the `tau`s SAPO.
        """

    @_kernel
    def grpo_loss_backward(
        self,
        grad: Any,
        logits: Any,
        tokens: Any,
        advantages: Any,
        *,
        old_logp: Any = None,
        ref_logp: Any = None,
        mask: Any = None,
        temperature: float = 0.9,
        beta: float = 0.04,
        eps_low: float = 0.2,
        eps_high: float = 0.4,
        cap: float | None = None,
        tau_positive: float | None = None,
        tau_negative: float | None = None,
        grad1: Any = None,
        out1: Any = None,
        grad2: Any = None,
        out2: Any = None,
        with_outputs: bool = False,
        want_logits: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `logits` in `grpo_loss`, from `grad`, that of its result."""

    @_kernel
    def int4_matmul(
        self,
        x: Any,
        packed: Any,
        scales: Any,
        *,
        zeros: Any = None,
        group_size: int = 128,
        out: Any = None,
    ) -> Any:
        """x[M, K] times the transpose of the 4-bit weights that `quantize_int4` gives. Without
        `zeros`, the zero is 8.
        """

    @_kernel
    def jsd(
        self,
        log_q: Any,
        log_p: Any,
        *,
        labels: Any = None,
        beta: float = 0.5,
        temperature: float | None = None,
        ignore_index: int = -100,
        reduce: bool = True,
        out: Any = None,
    ) -> Any:
        """The Jensen-Shannon divergence of rows of log-probabilities, or with a `temperature` of
        logits, as in Liger.
        """

    @_kernel
    def jsd_backward(
        self,
        grad: Any,
        log_q: Any,
        log_p: Any,
        *,
        labels: Any = None,
        beta: float = 0.5,
        temperature: float | None = None,
        ignore_index: int = -100,
        reduce: bool = True,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_log_q: bool = True,
        want_log_p: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `log_q` and `log_p` in `jsd`, from `grad`, that of its result."""

    @_kernel
    def kl_div(
        self,
        log_q: Any,
        p: Any,
        *,
        log_target: bool = False,
        eps: float = 1e-10,
        reduce: bool = True,
        out: Any = None,
    ) -> Any:
        """The Kullback-Leibler divergence of each row of `p` from `exp(log_q)`: their mean, or with
        `reduce=False` each one.
        """

    @_kernel
    def kl_div_backward(
        self,
        grad: Any,
        log_q: Any,
        p: Any,
        *,
        log_target: bool = False,
        eps: float = 1e-10,
        reduce: bool = True,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_log_q: bool = True,
        want_p: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `log_q` and `p` in `kl_div`, from `grad`, that of its result."""

    @_kernel
    def layer_norm(
        self, x: Any, weight: Any, bias: Any, *, eps: float = 1e-05, out: Any = None
    ) -> Any:
        """Normalises the last axis to a mean of 0 and a variance of 1, then applies `weight` and
        `bias`.
        """

    @_kernel
    def layer_norm_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        eps: float = 1e-05,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight` and `bias` in `layer_norm`, from `grad`, that of its
        result.
        """

    @_kernel
    def linear(
        self,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        residual: Any = None,
        relu: bool = False,
        gelu: bool = False,
        swiglu: bool = False,
        out: Any = None,
    ) -> Any:
        """`activation(x @ weight.T + bias) + residual`.

        GELU has its tanh form. For `swiglu`, the weight's rows alternate between the gate and the
        other factor.
        """

    @_kernel
    def linear_activation_gradient(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        bias: Any = None,
        relu: bool = False,
        gelu: bool = False,
        swiglu: bool = False,
        out: Any = None,
    ) -> Any:
        """The gradient of `x @ weight.T + bias`, from that of its activation in `linear`."""

    @_kernel
    def matmul(self, a: Any, b: Any, *, tf32: bool = False, out: Any = None) -> Any:
        """`a @ b` of vectors, matrices or batches that broadcast. 8-bit integers give i32, and f32
        keeps all its bits unless `tf32`.
        """

    @_kernel
    def matmul_mx(
        self,
        a: Any,
        a_scales: Any,
        b: Any,
        b_scales: Any,
        *,
        to: Any = "bf16",
        fp6_exponent_bits: int = 0,
        out: Any = None,
    ) -> Any:
        """a[M, K] times the transpose of b[N, K], in MXFP8, MXFP6, MXFP4 or NVFP4, with a row of
        scales for each row.
        """

    @_kernel
    def matmul_plain(self, a: Any, b: Any, *, out: Any = None) -> Any:
        """The product of two matrices as a plain loop, which the compiler schedules."""

    @_kernel
    def max(self, x: Any, *, axis: int = -1, keepdim: bool = False, out: Any = None) -> Any:
        """The greatest element along `axis`. NaN wins, and an empty axis is refused."""

    @_kernel
    def max_pool2d(
        self,
        x: Any,
        *,
        kernel_size: int = 2,
        stride: int | None = None,
        padding: int = 0,
        ceil_mode: bool = False,
        dilation: int = 1,
        out: Any = None,
    ) -> Any:
        """The maxima of square windows in the last two axes. `stride` defaults to their size."""

    @_kernel
    def mhc_coeffs(
        self,
        x: Any,
        phi: Any,
        bias: Any,
        alpha_pre: Any,
        alpha_post: Any,
        alpha_res: Any,
        *,
        iterations: int = 20,
        rms_eps: float = 1e-06,
        pre_eps: float = 0,
        sinkhorn_eps: float = 1e-06,
        post_mult: float = 2,
        out: Any = None,
    ) -> Any:
        """The weights `h_pre`, `h_post` and `h_res` of hyper-connections, from x[..., streams,
        width], as in Liger; and what the backward kernel needs.
        """

    @_kernel
    def mhc_coeffs_backward(
        self,
        grad: Any,
        out3: Any,
        x: Any,
        phi: Any,
        bias: Any,
        alpha_pre: Any,
        alpha_post: Any,
        alpha_res: Any,
        *,
        grad1: Any = None,
        grad2: Any = None,
        grad3: Any = None,
        iterations: int = 20,
        rms_eps: float = 1e-06,
        pre_eps: float = 0,
        sinkhorn_eps: float = 1e-06,
        post_mult: float = 2,
        want_x: bool = True,
        want_phi: bool = True,
        want_bias: bool = True,
        want_alpha_pre: bool = True,
        want_alpha_post: bool = True,
        want_alpha_res: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `phi`, `bias`, `alpha_pre`, `alpha_post` and `alpha_res` in
        `mhc_coeffs`, from `grad`, that of its result.
        """

    @_kernel
    def mhc_post_res(self, x: Any, f_out: Any, h_post: Any, h_res: Any, *, out: Any = None) -> Any:
        """The next streams of hyper-connections: `h_res @ x`, plus the layer's output `f_out` times
        each `h_post`.
        """

    @_kernel
    def mhc_post_res_backward(
        self,
        grad: Any,
        x: Any,
        f_out: Any,
        h_post: Any,
        h_res: Any,
        *,
        want_x: bool = True,
        want_f_out: bool = True,
        want_h_post: bool = True,
        want_h_res: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `f_out`, `h_post` and `h_res` in `mhc_post_res`, from `grad`, that
        of its result.
        """

    @_kernel
    def mhc_pre(self, x: Any, h_pre: Any, *, out: Any = None) -> Any:
        """A layer's input under hyper-connections: the weighted sum of the streams."""

    @_kernel
    def mhc_pre_backward(
        self,
        grad: Any,
        x: Any,
        h_pre: Any,
        *,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_h_pre: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x` and `h_pre` in `mhc_pre`, from `grad`, that of its result."""

    @_kernel
    def mla_decode(
        self,
        q: Any,
        cache: Any,
        page_table: Any,
        lengths: Any,
        *,
        scale: float | None = None,
        out: Any = None,
    ) -> Any:
        """Multi-head latent attention of q[batch, heads, tokens, 576] over cache[pages, page size,
        576]. A key's first 512 columns are its value.
        """

    @_kernel
    def mla_prefill(
        self,
        q: Any,
        q_rope: Any,
        k: Any,
        k_rope: Any,
        v: Any,
        *,
        causal: bool = True,
        scale: float | None = None,
        query_starts: Any = None,
        key_starts: Any = None,
        lse: bool = False,
        out: Any = None,
    ) -> Any:
        """`attention` whose q and k each come in two parts. `k_rope` may have one head for all. The
        last query is at the last key.
        """

    @_kernel
    def modulated_rms_norm(
        self,
        x: Any,
        scale: Any,
        *,
        weight: Any = None,
        shift: Any = None,
        eps: float = 1e-06,
        offset: float = 0,
        out: Any = None,
    ) -> Any:
        """The RMS norm of x times `1 + scale`, plus `shift`. Those two broadcast to x."""

    @_kernel
    def modulated_rms_norm_backward(
        self,
        grad: Any,
        x: Any,
        scale: Any,
        *,
        weight: Any = None,
        shift: Any = None,
        eps: float = 1e-06,
        offset: float = 0,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_scale: bool = True,
        want_weight: bool = True,
        want_shift: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `scale`, `weight` and `shift` in `modulated_rms_norm`, from `grad`,
        that of its result.
        """

    @_kernel
    def moe(
        self,
        x: Any,
        gate: Any,
        up: Any,
        down: Any,
        experts: Any,
        weights: Any,
        *,
        save: bool = False,
        out: Any = None,
    ) -> Any:
        """For each token of x[T, H], the sum over its `experts[T, C]` of `(silu(x @ gate) * (x @
        up)) @ down`, times `weights`. A choice of -1 adds nothing.
        """

    @_kernel
    def moe_backward(
        self,
        grad: Any,
        x: Any,
        gate: Any,
        up: Any,
        down: Any,
        experts: Any,
        weights: Any,
        *,
        out1: Any = None,
        want_x: bool = True,
        want_gate: bool = True,
        want_up: bool = True,
        want_down: bool = True,
        want_weights: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `moe`. `out1` is what it gives with `save`; without it, two products are
        repeated.
        """

    @_kernel
    def mrope(
        self, x: Any, cos: Any, sin: Any, temporal: int, height: int, *, out: Any = None
    ) -> Any:
        """Qwen2-VL's rotary embedding. `cos` and `sin` stack three tables, which give `temporal`
        columns, `height` columns and the rest.
        """

    @_kernel
    def mrope_backward(
        self,
        grad: Any,
        cos: Any,
        sin: Any,
        temporal: int,
        height: int,
        *,
        want_x: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `x` in `mrope`, from `grad`, that of its result."""

    @_kernel
    def neighborhood_attention(
        self,
        q: Any,
        k: Any,
        v: Any,
        *,
        window: int = 7,
        width: int | None = None,
        height: int | None = None,
        window_h: int | None = None,
        window_d: int | None = None,
        dilation: int = 1,
        scale: float | None = None,
        starts: Any = None,
        out: Any = None,
    ) -> Any:
        """NATTEN's attention, in which each token sees a window around itself. Gives the result and
        its log-sum-exp. With `width`, and `height` too, the tokens are the rows of an image or a
        video.
        """

    @_kernel
    def neighborhood_attention_backward(
        self,
        grad: Any,
        q: Any,
        k: Any,
        v: Any,
        result: Any,
        lse: Any,
        *,
        window: int = 7,
        width: int | None = None,
        height: int | None = None,
        window_h: int | None = None,
        window_d: int | None = None,
        dilation: int = 1,
        scale: float | None = None,
        starts: Any = None,
        want_q: bool = True,
        want_k: bool = True,
        want_v: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of q, k and v, from both outputs of `neighborhood_attention`."""

    @_kernel
    def poly_norm(
        self, x: Any, weight: Any, bias: Any, *, eps: float = 1e-06, out: Any = None
    ) -> Any:
        """The RMS norms of x³, x² and x, times the three weights, plus `bias`."""

    @_kernel
    def poly_norm_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        bias: Any,
        *,
        eps: float = 1e-06,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_weight: bool = True,
        want_bias: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `weight` and `bias` in `poly_norm`, from `grad`, that of its
        result.
        """

    @_kernel
    def quantize_fp8(
        self,
        x: Any,
        *,
        block_rows: int = 0,
        block_columns: int = 0,
        dtype: Any = "e4m3",
        out: Any = None,
    ) -> Any:
        """`q` in fp8 and an f32 matrix `scale`, with `x ≈ q * scale`. A block is the tensor (0, 0),
        a row (1, 0), (1, 128) or (128, 128).
        """

    @_kernel
    def quantize_int4(self, w: Any, *, group_size: int = 128, out: Any = None) -> Any:
        """Rounds each group of a row of w[N, K] to 16 steps. Gives `packed`, `scales` and `zeros`,
        for `int4_matmul`.
        """

    @_kernel
    def quantize_nvfp4(self, x: Any, *, scale: Any = None, out: Any = None) -> Any:
        """Rounds a matrix to NVFP4. Gives u8 codes, two to a byte, an e4m3 scale for each 16, and
        the f32 scale of the whole.
        """

    @_kernel
    def relu(self, x: Any, *, out: Any = None) -> Any:
        """`maximum(x, 0)`."""

    @_kernel
    def relu_backward(
        self, grad: Any, x: Any, *, with_outputs: bool = False, want_x: bool = True, out: Any = None
    ) -> Any:
        """The gradient of `x` in `relu`, from `grad`, that of its result."""

    @_kernel
    def rescale(self, x: Any, factor: Any, *, out: Any = None) -> Any:
        """Multiplies `x` in place by `factor`, which has no axes. If that is 1, x is not read."""

    @_kernel
    def rms_norm(
        self, x: Any, weight: Any, *, eps: float | None = None, offset: float = 0, out: Any = None
    ) -> Any:
        """Divides the last axis by its root mean square, and multiplies by `offset + weight`. By
        default `eps` is 2^-23, or for f64 2^-52.
        """

    @_kernel
    def rms_norm_backward(
        self,
        grad: Any,
        x: Any,
        weight: Any,
        *,
        eps: float | None = None,
        offset: float = 0,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_x: bool = True,
        want_weight: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x` and `weight` in `rms_norm`, from `grad`, that of its result."""

    @_kernel
    def rope(
        self,
        x: Any,
        cos: Any,
        sin: Any,
        *,
        interleaved: bool = False,
        width: int | None = None,
        out: Any = None,
    ) -> Any:
        """The rotary embedding: rotates element i of the last axis with i + half, or if
        `interleaved` with its neighbour. With `width`, only so many elements rotate.
        """

    @_kernel
    def rope_backward(
        self,
        grad: Any,
        cos: Any,
        sin: Any,
        *,
        interleaved: bool = False,
        width: int | None = None,
        want_x: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `x` in `rope`, from `grad`, that of its result."""

    @_kernel
    def rope_fp8(
        self,
        x: Any,
        cos: Any,
        sin: Any,
        scale: Any,
        *,
        interleaved: bool = False,
        width: int | None = None,
        to: Any = "e4m3",
        out: Any = None,
    ) -> Any:
        """`rope` over `scale`, saturated to fp8."""

    @_kernel
    def rope_fp8_backward(
        self,
        grad: Any,
        x: Any,
        cos: Any,
        sin: Any,
        scale: Any,
        *,
        interleaved: bool = False,
        width: int | None = None,
        to: Any = "e4m3",
        want_x: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `x` in `rope_fp8`, from `grad`, that of its result."""

    @_kernel
    def route_experts(
        self,
        logits: Any,
        *,
        k: int = 2,
        sigmoid: bool = False,
        normalize: bool = True,
        scale: float = 1.0,
        bias: Any = None,
        groups: int = 1,
        top_groups: int | None = None,
        out: Any = None,
    ) -> Any:
        """Each token's k best experts, by the softmax or sigmoid of its logits. Gives their weights
        and their numbers. `bias` and `top_groups` steer the choice, as in DeepSeek-V3.
        """

    @_kernel
    def route_experts_backward(
        self,
        grad: Any,
        out1: Any,
        logits: Any,
        *,
        k: int = 2,
        sigmoid: bool = False,
        normalize: bool = True,
        scale: float = 1.0,
        want_logits: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of the logits, from that of the weights. `out1` is the chosen experts."""

    @_kernel
    def sample(
        self,
        logits: Any,
        seed: int = ...,
        *,
        temperature: Any = None,
        top_k: Any = None,
        top_p: Any = None,
        min_p: Any = None,
        out: Any = None,
    ) -> Any:
        """Draws an i64 token from the softmax of each row, with no sort. Each setting is a tensor
        with an element for each row, or with no axes.
        """

    @_kernel
    def scaled_matmul(
        self,
        a: Any,
        b: Any,
        a_scale: Any,
        b_scale: Any,
        *,
        dtype: Any = "bf16",
        fast_accumulation: bool = False,
        out: Any = None,
    ) -> Any:
        """a[M, K] times b[K, N] in fp8. The shape of each scale says whether it covers the tensor,
        a row, 128 along K, or a block of 128 by 128.
        """

    @_kernel
    def sinkhorn(
        self, logits: Any, *, iterations: int = 20, eps: float = 1e-06, out: Any = None
    ) -> Any:
        """Square matrices whose rows and columns each sum to about 1, in at most 32 iterations."""

    @_kernel
    def sinkhorn_backward(
        self,
        grad: Any,
        logits: Any,
        *,
        iterations: int = 20,
        eps: float = 1e-06,
        want_logits: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradient of `logits` in `sinkhorn`, from `grad`, that of its result."""

    @_kernel
    def softmax(self, x: Any, *, axis: int = -1, out: Any = None) -> Any:
        """The softmax along `axis`. A row that is all -inf gives NaN."""

    @_kernel
    def softmax_backward(
        self, grad: Any, y: Any, *, axis: int = -1, want_x: bool = True, out: Any = None
    ) -> Any:
        """The gradient of `x` in `softmax`, from `grad`, that of its result. `y` is that result."""

    @_kernel
    def sparse_matmul(self, kept: Any, positions: Any, b: Any, *, out: Any = None) -> Any:
        """The 2:4 sparse matrix that `compress_sparse` gives, times b[K, N]."""

    @_kernel
    def sparse_mla(
        self,
        q: Any,
        cache: Any,
        indices: Any,
        *,
        scale: float | None = None,
        lse: bool = False,
        out: Any = None,
    ) -> Any:
        """FlashMLA's sparse attention: each token of q[tokens, heads, 576] sees the keys of the
        cache that its row of `indices` names. An index of -1 is skipped.
        """

    @_kernel
    def sparse_mla_indexer(
        self,
        q: Any,
        k: Any,
        weights: Any,
        *,
        top_k: int = 2048,
        k_scale: Any = None,
        begins: Any = None,
        ends: Any = None,
        page_table: Any = None,
        scores: bool = False,
        out: Any = None,
    ) -> Any:
        """The `top_k` keys of each token for `sparse_mla`, padded with -1. A key scores the sum
        over heads of `weights * relu(q . k)`.
        """

    @_kernel
    def sparsemax(self, x: Any, *, axis: int = -1, out: Any = None) -> Any:
        """The probabilities along `axis` that are nearest to x, most of which are 0."""

    @_kernel
    def sparsemax_backward(
        self, grad: Any, y: Any, *, axis: int = -1, want_x: bool = True, out: Any = None
    ) -> Any:
        """The gradient of `x` in `sparsemax`, from its result `y` and `grad`, that of `y`."""

    @_kernel
    def squared_relu(self, x: Any, *, out: Any = None) -> Any:
        """The square of `maximum(x, 0)`."""

    @_kernel
    def squared_relu_backward(
        self, grad: Any, x: Any, *, with_outputs: bool = False, want_x: bool = True, out: Any = None
    ) -> Any:
        """The gradient of `x` in `squared_relu`, from `grad`, that of its result."""

    @_kernel
    def ssd(
        self,
        x: Any,
        dt: Any,
        a: Any,
        b: Any,
        c: Any,
        *,
        d: Any = None,
        dt_bias: Any = None,
        softplus: bool = False,
        initial_state: Any = None,
        starts: Any = None,
        final_state: bool = False,
        out: Any = None,
    ) -> Any:
        """Mamba-2's scan of x[batch, length, heads, size].

        `b` and `c` are [batch, length, groups, state size]. `starts` packs sequences, and with
        `final_state` it also gives each one's last state.
        """

    @_kernel
    def ssd_backward(
        self,
        grad: Any,
        x: Any,
        dt: Any,
        a: Any,
        b: Any,
        c: Any,
        *,
        grad1: Any = None,
        d: Any = None,
        dt_bias: Any = None,
        softplus: bool = False,
        initial_state: Any = None,
        starts: Any = None,
        want_x: bool = True,
        want_dt: bool = True,
        want_a: bool = True,
        want_b: bool = True,
        want_c: bool = True,
        want_d: bool = True,
        want_dt_bias: bool = True,
        want_initial_state: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `x`, `dt`, `a`, `b`, `c`, `d`, `dt_bias` and `initial_state` in `ssd`,
        from `grad`, that of its result.
        """

    @_kernel
    def ssd_step(
        self,
        x: Any,
        dt: Any,
        a: Any,
        b: Any,
        c: Any,
        state: Any,
        *,
        d: Any = None,
        dt_bias: Any = None,
        softplus: bool = False,
        indices: Any = None,
        out: Any = None,
    ) -> Any:
        """One token of `ssd`. It updates `state` in place; `indices` says which state each sequence
        has.
        """

    @_kernel
    def sum(self, x: Any, *, axis: int = -1, keepdim: bool = False, out: Any = None) -> Any:
        """The sum along `axis`. Integers and bools give i64."""

    @_kernel
    def swiglu(self, gate: Any, up: Any, *, out: Any = None) -> Any:
        """`silu(gate) * up`."""

    @_kernel
    def swiglu_backward(
        self,
        grad: Any,
        gate: Any,
        up: Any,
        *,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_gate: bool = True,
        want_up: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `gate` and `up` in `swiglu`, from `grad`, that of its result."""

    @_kernel
    def top_k(self, x: Any, *, k: int = 1, out: Any = None) -> Any:
        """The k greatest elements of the last axis and their i64 indices, greatest first, with ties
        to the earlier.
        """

    @_kernel
    def transpose(self, x: Any, *, axis0: int = -2, axis1: int = -1, out: Any = None) -> Any:
        """A row-major copy of `x` with two axes swapped."""

    @_kernel
    def tvd(
        self,
        p: Any,
        q: Any,
        *,
        labels: Any = None,
        ignore_index: int = -100,
        reduce: bool = True,
        out: Any = None,
    ) -> Any:
        """The total variation distance of the rows of `p` and `q`: their mean, or with
        `reduce=False` each one.
        """

    @_kernel
    def tvd_backward(
        self,
        grad: Any,
        p: Any,
        q: Any,
        *,
        labels: Any = None,
        ignore_index: int = -100,
        reduce: bool = True,
        share_gradients: bool = False,
        with_outputs: bool = False,
        want_p: bool = True,
        want_q: bool = True,
        out: Any = None,
    ) -> Any:
        """The gradients of `p` and `q` in `tvd`, from `grad`, that of its result."""
