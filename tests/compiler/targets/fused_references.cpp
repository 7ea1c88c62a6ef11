// The fused operators, from their definitions. A backward kernel is held to central differences.

#include <map>
#include <numbers>
#include <numeric>
#include <span>

#include "tests/compiler/targets/references.h"
#include "tests/kernels/product_reference.h"

namespace kiln::test {
namespace {

double silu(double x) { return x / (1 + std::exp(-x)); }

Numbers tabulate(size_t count, const std::function<double(size_t)>& element) {
  Numbers values;
  for (size_t i = 0; i < count; ++i) values.push_back(element(i));
  return values;
}

/// The mean of each run of `length` terms.
Numbers means(size_t count, size_t length, const std::function<double(size_t)>& term) {
  Numbers totals(count / length);
  for (size_t i = 0; i < count; ++i) totals[i / length] += term(i) / static_cast<double>(length);
  return totals;
}

size_t width(const Data& x) { return x.shape.back(); }

/// A function of the first two inputs' elements.
Forward by_element(double (*function)(double, double)) {
  return [=](Tensors in) {
    const Numbers &a = in[0].values, &b = in.back().values;
    return std::vector<Numbers>{tabulate(a.size(), [&](size_t i) { return function(a[i], b[i]); })};
  };
}

Forward mean_row_sum(double (*function)(double, double)) {
  return [=](Tensors in) {
    const Numbers terms = by_element(function)(in)[0];
    return std::vector<Numbers>{
        Numbers{std::reduce(terms.begin(), terms.end()) / static_cast<double>(in[0].shape[0])}};
  };
}

Numbers normed(const Numbers& x, size_t length, double eps = 1e-6) {
  const Numbers squares = means(x.size(), length, [&](size_t i) { return x[i] * x[i]; });
  return tabulate(x.size(), [&](size_t i) { return x[i] / std::sqrt(squares[i / length] + eps); });
}

/// `finish` takes the element of the normed first input, and its index.
std::vector<Numbers> after_norm(const Data& x,
                                const std::function<double(double, size_t)>& finish) {
  const Numbers n = normed(x.values, width(x));
  return {tabulate(n.size(), [&](size_t i) { return finish(n[i], i); })};
}

std::vector<Numbers> add_rms_norm(Tensors in) {
  const Data h{f64, in[0].shape,
               by_element(+[](double a, double b) { return a + b; })({in[0], in[1]})[0]};
  return {after_norm(h, [&](double n, size_t i) { return n * in[2].values[i % width(h)]; })[0],
          h.values};
}

std::vector<Numbers> poly_norm(Tensors in) {
  Numbers y(in[0].values.size(), in[2].values[0]);
  for (const int power : {1, 2, 3}) {
    const auto raised = [&](size_t i) { return std::pow(in[0].values[i], power); };
    const Numbers n = normed(tabulate(y.size(), raised), width(in[0]));
    for (size_t i = 0; i < y.size(); ++i) y[i] += in[1].values[3 - power] * n[i];
  }
  return {y};
}

/// In four groups.
std::vector<Numbers> group_norm(Tensors in) {
  const Numbers& x = in[0].values;
  const size_t channels = in[0].shape[1], pixels = x.size() / in[0].shape[0] / channels;
  const size_t length = pixels * channels / 4;
  const Numbers centres = means(x.size(), length, [&](size_t i) { return x[i]; });
  const Numbers n = normed(tabulate(x.size(), [&](size_t i) { return x[i] - centres[i / length]; }),
                           length, 1e-5);
  return {tabulate(x.size(), [&](size_t i) {
    return n[i] * in[1].values[i / pixels % channels] + in[2].values[i / pixels % channels];
  })};
}

/// By bisection on the threshold.
std::vector<Numbers> sparsemax(Tensors in) {
  const Numbers& x = in[0].values;
  const size_t length = width(in[0]);
  Numbers low(x.size() / length, -16);
  const auto element = [&](size_t i, double step) {
    return std::max(x[i] - low[i / length] - step, 0.0);
  };
  for (int power = 4; power > -45; --power) {
    const double step = std::ldexp(1, power);
    const Numbers average = means(x.size(), length, [&](size_t i) { return element(i, step); });
    for (size_t row = 0; row < low.size(); ++row)
      if (average[row] * static_cast<double>(length) >= 1) low[row] += step;
  }
  return {tabulate(x.size(), [&](size_t i) { return element(i, 0); })};
}

std::vector<Numbers> cross_entropy_lse(Tensors in) {
  const Numbers& x = in[0].values;
  const size_t length = width(in[0]);
  Numbers lse = means(x.size(), length, [&](size_t i) { return std::exp(x[i]); });
  for (double& value : lse) value = std::log(value * static_cast<double>(length));
  const auto loss = [&](size_t row) {
    return lse[row] - x[row * length + static_cast<size_t>(in[1].values[row])];
  };
  return {tabulate(lse.size(), loss), lse};
}

/// With no old policy the ratio is 1, and only its gradient is not, so it is taken from `fixed`.
std::vector<Numbers> grpo_loss(Tensors in, const Numbers& fixed = {}) {
  const size_t length = width(in[0]);
  const auto logit = [&](size_t i) { return in[0].values[i] / 0.9; };
  Numbers lse = means(in[0].values.size(), length, [&](size_t i) { return std::exp(logit(i)); });
  for (double& value : lse) value = std::log(value * static_cast<double>(length));
  const Numbers logp = tabulate(lse.size(), [&](size_t row) {
    return logit(row * length + static_cast<size_t>(in[1].values[row])) - lse[row];
  });
  const auto loss = [&](size_t row) {
    return -in[2].values[row / width(in[1])] *
           (fixed.empty() ? 1 : std::exp(logp[row] - fixed[row]));
  };
  return {tabulate(lse.size(), loss), logp, lse};
}

/// With three tables, in sections of 8, 12 and the rest. A fourth input divides the result.
std::vector<Numbers> rope(Tensors in) {
  const Numbers& x = in[0].values;
  const size_t length = width(in[0]), half = length / 2, tokens = in[0].shape[2];
  return {tabulate(x.size(), [&](size_t i) {
    const size_t column = i % half,
                 section = in[1].shape.size() < 3 ? 0 : (column >= 8) + (column >= 20);
    const size_t angle = (section * tokens + i / length % tokens) * half + column;
    const double other = i % length < half ? -x[i + half] : x[i - half];
    const double y = x[i] * in[1].values[angle] + other * in[2].values[angle];
    return in.size() > 3 ? std::clamp(y / in[3].values[0], -448.0, 448.0) : y;
  })};
}

std::vector<Numbers> sinkhorn(Tensors in) {
  const size_t n = width(in[0]);
  Numbers m = tabulate(in[0].values.size(), [&](size_t i) { return std::exp(in[0].values[i]); });
  for (int step = 0; step < 40; ++step) {
    const auto line = [&](size_t i) { return step % 2 == 0 ? i / n : i / (n * n) * n + i % n; };
    Numbers totals(m.size() / n, step == 0 ? 0 : 1e-6);
    for (size_t i = 0; i < m.size(); ++i) totals[line(i)] += m[i];
    for (size_t i = 0; i < m.size(); ++i) m[i] = m[i] / totals[line(i)] + (step == 0 ? 1e-6 : 0);
  }
  return {m};
}

/// Of four streams, with the last output after the three that count.
std::vector<Numbers> mhc_coeffs(Tensors in) {
  const Numbers& x = in[0].values;
  const size_t depth = in[1].shape[0], count = width(in[1]);
  std::vector<Numbers> out(4);
  for (size_t first = 0; first < x.size(); first += depth) {
    const double squares = std::inner_product(&x[first], &x[first] + depth, &x[first], 0.0);
    for (size_t j = 0; j < count; ++j) {
      double product = 0;
      for (size_t k = 0; k < depth; ++k) product += x[first + k] * in[1].values[k * count + j];
      const size_t part = std::min<size_t>(j / 4, 2);
      const double normed = product / std::sqrt(squares / static_cast<double>(depth) + 1e-6);
      const double logit = normed * in[3 + part].values[0] + in[2].values[j];
      out[part].push_back(part == 2 ? logit : (part == 0 ? 1 : 2) / (1 + std::exp(-logit)));
      out[3].push_back(product);
    }
    out[3].push_back(squares);
  }
  out[2] = sinkhorn({{f64, {in[0].shape[0], 4, 4}, out[2]}})[0];
  return out;
}

/// Each run of `weights` gives a row, from the streams of its token.
Numbers mixed(const Data& x, const Data& weights) {
  const size_t n = x.shape[1], length = width(x), rows = weights.values.size() / n;
  return tabulate(rows * length, [&](size_t i) {
    const size_t row = i / length, token = row / (rows / x.shape[0]);
    double total = 0;
    for (size_t k = 0; k < n; ++k)
      total += weights.values[row * n + k] * x.values[(token * n + k) * length + i % length];
    return total;
  });
}

std::vector<Numbers> mhc_post_res(Tensors in) {
  Numbers y = mixed(in[0], in[3]);
  const size_t n = in[0].shape[1], length = width(in[0]);
  for (size_t i = 0; i < y.size(); ++i)
    y[i] += in[2].values[i / length] * in[1].values[i / length / n * length + i % length];
  return {y};
}

/// Of a step too, whose third input is the state.
std::vector<Numbers> causal_conv1d(Tensors in) {
  const size_t channels = width(in[0]), taps = width(in[1]),
               length = in.size() > 2 ? 1 : in[0].shape[1];
  return {tabulate(in[0].values.size(), [&](size_t i) {
    double total = 0;
    for (size_t back = 0; back < taps; ++back) {
      const double input = back <= i / channels % length ? in[0].values[i - back * channels]
                           : in.size() > 2               ? in[2].values[(i + 1) * (taps - 1) - back]
                                                         : 0;
      total += in[1].values[(i % channels + 1) * taps - 1 - back] * input;
    }
    return total;
  })};
}

/// The delta rule or Mamba-2, with one key head. With a sixth input, the state, it is a step.
Forward recurrence(bool is_delta) {
  return [=](Tensors in) {
    const Data &q = in[is_delta ? 0 : 4], &k = in[is_delta ? 1 : 3], &v = in[is_delta ? 2 : 0];
    const size_t keys = width(k), size = width(v), heads = v.shape.end()[-2];
    Numbers out(v.values.size()), states(heads * size * keys);
    for (size_t i = 0; i < out.size(); ++i) {
      const size_t gate = i / size, first = gate / heads * keys;
      const double beta = in[is_delta ? 4 : 1].values[gate];
      const double g = is_delta ? in[3].values[gate] : beta * in[2].values[gate % heads];
      const std::span state(&states[i % (heads * size) * keys], keys);
      double error = v.values[i];
      for (size_t j = 0; j < keys; ++j) {
        if (in.size() > 5)
          state[j] = in[5].values[is_delta ? (gate * keys + j) * size + i % size : i * keys + j];
        state[j] *= std::exp(g);
        if (is_delta) error -= state[j] * k.values[first + j];
      }
      for (size_t j = 0; j < keys; ++j) {
        state[j] += beta * error * k.values[first + j];
        out[i] += state[j] * q.values[first + j] / (is_delta ? std::sqrt(keys) : 1);
      }
    }
    return std::vector<Numbers>{out};
  };
}

/// Each row has one logit far above the rest.
std::vector<Numbers> sample(Tensors in) {
  return {tabulate(in[0].shape[0], [&](size_t row) {
    const std::span own(&in[0].values[row * width(in[0])], width(in[0]));
    return static_cast<double>(std::ranges::max_element(own) - own.begin());
  })};
}

/// These round the results of products before they multiply them again.
bool chains_products(const std::string& name) {
  return name == "gated_delta_rule" || name == "ssd";
}

const std::map<std::string, Forward>& definitions() {
  static const std::map<std::string, Forward> all{
      {"add_rms_norm", add_rms_norm},
      {"causal_conv1d", causal_conv1d},
      {"causal_conv1d_step", causal_conv1d},
      {"gated_delta_rule", recurrence(true)},
      {"gated_delta_rule_step", recurrence(true)},
      {"sample", sample},
      {"ssd", recurrence(false)},
      {"ssd_step", recurrence(false)},
      {"cross_entropy_lse", cross_entropy_lse},
      {"dyt",
       [](Tensors in) {
         return std::vector<Numbers>{tabulate(in[0].values.size(), [&](size_t i) {
           return std::tanh(in[1].values[0] * in[0].values[i]) * in[2].values[i % width(in[0])];
         })};
       }},
      {"gated_rms_norm",
       [](Tensors in) {
         return after_norm(in[0], [&](double n, size_t i) {
           return n * silu(in[1].values[i]) * in[2].values[i % width(in[0])];
         });
       }},
      {"geglu", by_element([](double g, double u) {
         const double inner = std::sqrt(2 / std::numbers::pi) * (g + 0.044715 * g * g * g);
         return g * (1 + std::tanh(inner)) / 2 * u;
       })},
      {"gelu",
       by_element([](double x, double) { return x * std::erfc(-x / std::numbers::sqrt2) / 2; })},
      {"glu", by_element([](double g, double u) { return u / (1 + std::exp(-g)); })},
      {"group_norm", group_norm},
      {"grpo_loss", [](Tensors in) { return grpo_loss(in); }},
      {"jsd", mean_row_sum([](double x, double y) {
         const double m = std::log((std::exp(x) + std::exp(y)) / 2);
         return (std::exp(x) * (x - m) + std::exp(y) * (y - m)) / 2;
       })},
      {"kl_div",
       mean_row_sum([](double x, double p) { return p * (std::log(std::max(p, 1e-10)) - x); })},
      {"mhc_coeffs", mhc_coeffs},
      {"mhc_post_res", mhc_post_res},
      {"mhc_pre", [](Tensors in) { return std::vector<Numbers>{mixed(in[0], in[1])}; }},
      {"modulated_rms_norm",
       [](Tensors in) {
         const size_t length = width(in[0]), run = length * in[0].shape[1];
         return after_norm(in[0], [&](double n, size_t i) {
           return n * (1 + in[1].values[i / run * length + i % length]);
         });
       }},
      {"mrope", rope},
      {"poly_norm", poly_norm},
      {"relu", by_element([](double x, double) { return std::max(x, 0.0); })},
      {"rope", rope},
      {"rope_fp8", rope},
      {"sinkhorn", sinkhorn},
      {"sparsemax", sparsemax},
      {"squared_relu", by_element([](double x, double) { return x > 0 ? x * x : 0; })},
      {"swiglu", by_element([](double g, double u) { return silu(g) * u; })},
      {"tvd", mean_row_sum([](double p, double q) { return std::abs(p - q) / 2; })}};
  return all;
}

void check_backward(const std::string& name, Tensors given, Tensors outputs) {
  std::vector<Data> in(given.begin() + 1, given.end());
  Forward forward = definitions().at(name);
  // Where a backward kernel lacks an input, any will do. Sparsemax leaves its own results alone.
  if (name.ends_with("rope")) in.insert(in.begin(), given[0]);
  if (name == "mhc_coeffs") in.erase(in.begin());
  if (name == "group_norm") in.push_back(in[1]);
  if (name == "sparsemax")
    for (double& value : in[0].values) value = value > 0 ? value + 1 : 0;
  if (name == "grpo_loss")
    forward = [fixed = grpo_loss(in)[1]](Tensors x) { return grpo_loss(x, fixed); };
  check_gradients(forward, in, given[0], outputs, chains_products(name) ? 2e-2 : 2e-3);
}

/// Of SwiGLU.
void check_activation_gradient(Tensors in, const Data& found) {
  const Data &x = in[1], &weight = in[2];
  const Data product{
      f64, found.shape,
      sums_of(x.shape[0], weight.shape[0], x.shape[1],
              [&](int64_t i, int64_t j, int64_t k) { return at(x, i, k) * at(weight, j, k); })};
  const auto gate = [](Tensors v) {
    const Numbers& pairs = v[0].values;
    return std::vector<Numbers>{tabulate(
        pairs.size() / 2, [&](size_t i) { return silu(pairs[2 * i]) * pairs[2 * i + 1]; })};
  };
  check_gradients(gate, {product}, in[0], {found});
}

}  // namespace

void check_gradients(const Forward& forward, std::vector<Data> in, const Data& grad,
                     Tensors gradients, double tolerance) {
  const auto total = [&] {
    const Numbers y = forward(in)[0];
    return std::inner_product(y.begin(), y.end(), grad.values.begin(), 0.0);
  };
  for (size_t k = 0; k < gradients.size(); ++k) {
    const Numbers& found = gradients[k].values;
    if (k >= in.size() && found.empty()) continue;  // Of an input that was left out.
    REQUIRE(found.size() == in[k].values.size());
    Data sampled{gradients[k].dtype};
    Numbers expected;
    const size_t last = found.size() - 1,
                 greatest = std::ranges::max_element(found) - found.begin();
    for (const size_t i : {size_t{0}, last / 3, last / 2, last, greatest}) {
      constexpr double step = 0x1p-20;
      in[k].values[i] += step;
      const double above = total();
      in[k].values[i] -= 2 * step;
      expected.push_back((above - total()) / (2 * step));
      in[k].values[i] += step;
      sampled.values.push_back(found[i]);
    }
    check_close(sampled, expected, tolerance);
  }
}

bool check_fused(const Trial& trial, const std::vector<Data>& outputs) {
  const std::string& name = trial.kernel;
  const std::string forward = name.substr(0, name.rfind("_backward"));
  if (name == "linear_activation_gradient") {
    check_activation_gradient(trial.inputs, outputs[0]);
  } else if (!definitions().contains(forward)) {
    return false;
  } else if (forward != name) {
    check_backward(forward, trial.inputs, outputs);
  } else {
    const std::vector<Numbers> expected = definitions().at(name)(trial.inputs);
    REQUIRE(outputs.size() == expected.size());
    for (size_t k = 0; k < outputs.size(); ++k) {
      // The hardware's tanh keeps eleven bits.
      check_close(outputs[k], expected[k],
                  chains_products(name) ? 2e-2
                  : name == "dyt"       ? 2e-3
                                        : 1e-4);
    }
  }
  return true;
}

}  // namespace kiln::test
